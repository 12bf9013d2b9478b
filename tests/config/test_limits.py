"""However large a config is, the work grows with its size, and messages stay short."""

import json
import sys

import pytest
from click.testing import CliRunner

from ipu_optim import ConfigError
from ipu_optim.cli import main
from ipu_optim.config.loading import load
from tests.config.samples import CONFORMER, DEEPMD, OPTIMIZER_CONFIG, SAMPLES

LONG = "k" * 100_000
WORDS = "k " * 50_000


def messages(source, **arguments):
    try:
        return load(source, **arguments).warnings
    except ConfigError as error:
        return [str(error)]


def with_junk(config, junk):
    """Yield the config with `junk` in each of its mappings in turn."""
    yield {**config, **junk}
    for key, value in config.items():
        for inner in with_junk(value, junk) if isinstance(value, dict) else ():
            yield {**config, key: inner}


@pytest.mark.representatives(2)
@pytest.mark.parametrize("dialect", SAMPLES)
def test_messages_are_short(dialect):
    for junk in ({LONG: 1}, {WORDS: {"a": 1}}, {"optimizer": LONG}, {f"decay{i}": 1 for i in range(300)}):
        for config in with_junk(SAMPLES[dialect], junk):
            assert len("".join(messages(config))) < 10_000


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", f'{{"{LONG}": 1, "{LONG}": 2}}'),
        ("a.yaml", f"a: *{LONG}"),
        ("a.yaml", f"a: !{LONG} 1"),
        ("a.toml", f"[{LONG}]\n[{LONG}]"),
        ("a.toml", "".join(f"[t{i}]\n" for i in range(5000))),
    ],
    ids=range(5),
)
def test_messages_about_the_text_are_short(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    for key in (None, LONG):
        (message,) = messages(tmp_path / name, key=key)
        assert message.startswith(str(tmp_path / name)) and len(message) <= 1500


def calls(action):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


SHAPES = {
    "blocks": lambda n: {f"t{i}": {} for i in range(n)},
    "configs": lambda n: {f"t{i}": CONFORMER for i in range(n)},
    "in an open block": lambda n: {**CONFORMER, **{f"t{i}": 1 for i in range(n)}},
    "in a closed block": lambda n: {**DEEPMD, "optimizer": {f"t{i}": 1 for i in range(n)}},
    "beside a type": lambda n: {**OPTIMIZER_CONFIG, "warmup": {"type": "linear", **{f"t{i}": {} for i in range(n)}}},
    "in a schedule": lambda n: {"optimizer": "sgd", "learning_rate": {f"t{i}": 1 for i in range(n)}},
}


@pytest.mark.representatives(4)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_is_linear(shape):
    small, large = (calls(lambda n=n: messages(SHAPES[shape](n))) for n in (150, 600))
    assert large < 4.5 * small


def test_explain_shows_only_the_ends_of_a_long_list(tmp_path):
    rate = {"schedule": "stepwise", "boundaries": list(range(5000)), "values": [1] * 5000 + [0]}
    (tmp_path / "a.json").write_text(json.dumps({"optimizer": "sgd", "learning_rate": rate}))
    output = CliRunner().invoke(main, ["explain", str(tmp_path / "a.json")]).output
    assert "4999]" in output and "5,000" in output and len(output) < 5000
