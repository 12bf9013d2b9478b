"""Whatever a config has become, the reader answers with a working function or a `ConfigError`."""

import copy
import inspect
import json
import math
import os
import random

import pytest

from ipu_optim import ConfigError
from ipu_optim.config import explanation
from ipu_optim.config.dialects import DIALECTS
from ipu_optim.config.formats import yaml_text
from ipu_optim.config.loading import load
from tests.config.samples import SAMPLES
from tests.config.test_reading import CLEAN

ROUNDS = int(os.environ.get("IPU_OPTIM_MUTATIONS", 600))
VALUES = [
    *(None, True, False, 0, 1, -1, 2, 7, 1000, 2**31 - 1, 2**31, 10**400),
    *(0.0, 0.5, 1.5, -0.5, 1e-3, 1e-320, 1e-40, 3e38, 1e300, math.nan, math.inf),
    *("", "x", "1e-4", "(", "0.5,0.1", "dynamic", "sum", "float16", "extrapolate", "SQuAD", "efficientnet", "cifar-10"),
    *([], [0], [1, 2], [0.5, "a"], [[1]], [None], ["(?i)a"], {}, {"type": "x"}, {"0": 1}, {1: None}, {"steps": 2}),
]
TOKENS = [
    *"{}[]:,\"'#&*!|>-=.\\\n\t \0é",
    "<<: ",
    "---\n",
    "/*",
    "//",
    "!!python/name:os ",
    "&a ",
    "*a",
    "1e999",
    "\\ud800",
]


def vocabulary(dialect):
    """Every name in the dialect's tables, so that mutations reach the settings that the samples leave out."""
    words = set()

    def collect(value):
        if isinstance(value, str) and value.isidentifier():
            words.add(value)
        elif isinstance(value, (dict, tuple)):
            for item in value.items() if isinstance(value, dict) else value:
                collect(item)

    top = DIALECTS[dialect]
    parts = [part for _, part in inspect.getmembers(top, inspect.ismodule) if part.__package__ == top.__name__]
    collect(tuple(value for module in (top, *parts) for name, value in vars(module).items() if name.isupper()))
    if dialect == "native":
        words.update(part for row in explanation.rows(load(SAMPLES[dialect])) for part in row.key.split("."))
    return sorted(words)


def mappings_in(value):
    return [value, *(inner for item in value.values() if isinstance(item, dict) for inner in mappings_in(item))]


def mutated(config, words, rng):
    config = copy.deepcopy(config)
    for _ in range(rng.randint(1, 3)):
        mapping = rng.choice(mappings_in(config))
        key = rng.choice(list(mapping)) if mapping and rng.random() < 0.5 else rng.choice(words)
        if rng.random() < 0.15:
            mapping.pop(key, None)
        else:
            is_name = isinstance(mapping.get(key), str) and rng.random() < 0.7
            mapping[key] = copy.deepcopy(rng.choice(words if is_name else VALUES))
    return config


def loads(source, *settings, **arguments):
    try:
        result = load(source, settings, **arguments)
    except ConfigError:
        return False
    assert load(result.to_config()).function == result.function
    curve = explanation.curve(result.function)
    for step in (*curve.landmarks(), 0, 2**31 - 1) if curve else ():
        assert 0 <= result.function.learning_rate_at(step) < math.inf
    return True


@pytest.mark.parametrize("dialect", SAMPLES)
@pytest.mark.representatives(2)
def test_mutated_settings(dialect):
    rng, words, loaded = random.Random(dialect), vocabulary(dialect), 0
    for _ in range(ROUNDS):
        config, settings = mutated(SAMPLES[dialect], words, rng), []
        choices = {
            "dialect": list(DIALECTS),
            "key": [*words, *config],
            "base": list(SAMPLES.values()),
            "total_steps": VALUES,
            "num_examples": [1, 1000, 2**31 - 1],
            "overrides": [{"optimizer": name} for name in ("sgd", "sgdm", "adam", "adamw", "lars", None, 3)],
        }
        arguments = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.1}
        if rng.random() < 0.1:
            settings.append(
                ".".join(rng.sample([*words, *map(str, config)], rng.randint(1, 2)))
                + f"={json.dumps(rng.choice(VALUES))}"
            )
        try:
            loaded += loads(config, *settings, **arguments)
        except Exception as error:
            raise AssertionError(f"load({config}, {settings}, **{arguments})") from error
    assert 0.02 * ROUNDS < loaded < 0.9 * ROUNDS


@pytest.mark.parametrize("kind", CLEAN)
def test_mutated_text(kind, tmp_path):
    rng, path, loaded = random.Random(kind), tmp_path / f"run.{kind}", 0
    writers = {"yaml": [yaml_text.dump], "json": [lambda config: json.dumps(config, indent=1)], "toml": []}[kind]
    texts = [CLEAN[kind], *(write(config) for write in writers for config in SAMPLES.values())]
    for _ in range(ROUNDS):
        raw = rng.choice(texts).encode()
        for _ in range(rng.randint(1, 2)):
            start, other = rng.randrange(len(raw)), rng.randrange(len(raw))
            inserted = rng.choice(
                [rng.choice(TOKENS).encode(), raw[other : other + 20], bytes([rng.randrange(256)]), b""]
            )
            raw = raw[:start] + inserted + raw[start + rng.choice([0, 0, 1, 10]) :]
        path.write_bytes(raw)
        try:
            loaded += loads(path)
        except Exception as error:
            raise AssertionError(raw) from error
    assert 0.02 * ROUNDS < loaded < 0.9 * ROUNDS
