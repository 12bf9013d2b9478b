"""Files as people save them."""

import json

import pytest
import yaml

from ipu_optim import ConfigError, adamw, from_config
from ipu_optim.config.document import MAX_BYTES, MAX_DEPTH
from ipu_optim.config.formats import yaml_text
from ipu_optim.config.overrides import apply_settings
from ipu_optim.config.reading import read

EXPECTED = adamw(
    {"schedule": "stepwise", "boundaries": [1000], "values": [1e-4, 0.5]}, amsgrad=True, outputs=(None, "loss")
)
CLEAN = {
    "yaml": "# Café\noptimizer: adamw\nlearning_rate:\n  schedule: stepwise\n  boundaries: [1000]\n"
    "  values: [1e-4, 0.5]\namsgrad: true\noutputs: [null, loss]\n",
    "json": '// Café\n{"optimizer": "adamw",\n "learning_rate": {"schedule": "stepwise", "boundaries": [1000],\n'
    ' "values": [1e-4, 0.5]},\n "amsgrad": true, "outputs": [null, "loss"]}\n',
    "toml": '# Café\noptimizer = "adamw"\namsgrad = true\noutputs = ["none", "loss"]\n[learning_rate]\n'
    'schedule = "stepwise"\nboundaries = [1000]\nvalues = [1e-4, 0.5]\n',
}
SAVED = {
    "clean": str.encode,
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "quoted numbers": lambda text: (
        text.replace("1e-4", '"1e-4"').replace("0.5", '" .5"').replace("1000", '"1e3"').encode()
    ),
    "quoted flag": lambda text: text.replace("true", '"Yes"').encode(),
    "letter case": lambda text: text.replace("adamw", "AdamW").replace("stepwise", "STEPWISE").encode(),
    "key case": lambda text: text.replace("learning_rate", "Learning-Rate").replace("values", "VALUES").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("kind", CLEAN)
def test_however_it_was_saved(kind, how, write):
    assert from_config(write(f"run.{kind}", SAVED[how](CLEAN[kind]))) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("value", ["é", "±", "°", "€ 5", "Müller \u2014 ½"])
def test_a_short_value_is_never_guessed_at(value, encoding, write):
    assert read(write("a.yaml", f"a: {value}".encode(encoding))).data == {"a": value}


@pytest.mark.parametrize("kind", CLEAN)
def test_the_format_is_recognised_without_its_extension(kind, write):
    assert from_config(str(write("run.cfg", CLEAN[kind]))) == EXPECTED
    assert from_config(write(f"run.{kind.upper()}", CLEAN[kind])) == EXPECTED


def test_json_with_comments_and_trailing_commas(write):
    text = '{ /* a: "b" */ "a": "x // y, ]", # c\n "b": [1, 2, /* d */ ], "c": "\\" /* e */", // f\n}'
    assert read(write("a.json", text)).data == {"a": "x // y, ]", "b": [1, 2], "c": '" /* e */'}


def test_yaml_scalars(write):
    text = "a: [1e-4, 5e8, 1_000, .5, '16.32', 0x10, ~, off, 010, 1:30, 2024-01-02, !!str 1, !!float '2']\non: 1\n3: x"
    values = [1e-4, 5e8, 1000, 0.5, "16.32", 16, None, False, "010", "1:30", "2024-01-02", "1", 2]
    assert read(write("a.yaml", text)).data == {"a": values, "on": 1, 3: "x"}


def test_yaml_anchors_merges_and_tuples(write):
    text = """
    a: &a {x: 1, y: 1, z: 1}
    b: &b {y: 2, t: !!python/tuple [3, 4]}
    repeated: {z: 3, <<: *a, <<: *b}
    listed: {<<: [*a, *b]}
    same: *a
    """
    data = read(write("a.yaml", text)).data
    assert data["repeated"] == {"x": 1, "y": 2, "z": 3, "t": [3, 4]}
    assert data["listed"] == {"x": 1, "y": 1, "z": 1, "t": [3, 4]}
    assert data["same"] == data["a"] and data["same"] is not data["a"]


def test_yaml_needs_no_libyaml(write, monkeypatch):
    monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
    assert from_config(write("a.yaml", CLEAN["yaml"])) == EXPECTED


def test_what_is_written_reads_back(write):
    data = {"task": {"a": ["1e5", "no", "Null", "", "é", 1e-5, 1e22, None], "b": [{"c": 1}], 2: "x: y"}}
    assert read(write("a.yaml", yaml_text.dump(data))).data == yaml.safe_load(yaml_text.dump(data)) == data


def test_a_key_may_repeat_with_the_same_value(write):
    assert read(write("a.yaml", "a: [1]\nb: 2\na: [1.0]\n")).data == {"a": [1], "b": 2}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(MAX_DEPTH))
REFUSED = [
    ("a.yaml", "optimizer: adam\nclip_norm: 1\n\nclip_norm: 2\n", "line 4: clip_norm is set twice: to 1 on line 2.* 2"),
    ("a.json", '{"a": {"b":\n1, "c": ":",\n"b"\n: 2}}', "line 3: b is set twice: to 1 on line 1"),
    ("a.toml", "a = 1\nb = 2\na = 3\n", "line 3: 'a = 3' sets a key twice"),
    ("a.yaml", "optimizer: adam\nOptimizer: sgd\n", "line 2: optimizer is set twice.*'adam'.*'sgd'"),
    ("a.yaml", "optimizer: adam\n---\noptimizer: sgd\n", "line 2: a second YAML document"),
    ("a.yaml", "optimizer: adam\nlearning_rate: 0,001\n", "line 2: learning_rate: '0,001' .* no commas"),
    ("a.yaml", "optimizer: adam\nwarmup_steps: 010\n", "line 2: warmup_steps: '010' .* leading zeros"),
    ("a.yaml", "optimizer: adam\nweight_decay:\n", "line 2: weight_decay: None .* a number"),
    ("a.yaml", "optimizer: adam\nloss_scale: .nan\n", "line 2: loss_scale: nan"),
    ("a.yaml", "optimizer: adam\nloss_scale: 0\n", "line 2: loss_scale: 0"),
    ("a.json", '{"optimizer": "adam",\n"loss_scael": 128}', "line 2: loss_scael: 128 .* 'loss_scale'"),
    ("a.toml", 'optimizer = "sgd"\n[learning_rate]\nschedule = "cosin"\n', "toml: learning_rate.schedule.* 'cosine'"),
    ("a.yaml", "a:\n\tb: 1\n", "line 2: .*not tabs"),
    ("a.yaml", "a: 1\nb: *c\n", r"line 2: \*c has no anchor"),
    ("a.yaml", "a: &a [*a]\n", r"line 1: \*a has no anchor"),
    ("a.yaml", "a:\n  <<: 3\n", "line 2: '<<' merges mappings"),
    ("a.yaml", "? [a]\n: 1\n", "line 1: .*cannot be a key"),
    ("a.yaml", "- a\n", "expected a mapping"),
    ("a.yaml", "# nothing\n", "empty"),
    ("a.json", '{"a": 1\n"b": 2}', "line 2: this is not valid JSON"),
    ("a.json", '{"a": 1}\n/* never closed', "line 2: this is not valid JSON"),
    ("a.toml", "a = 1\nb = \n", "line 2: this is not valid TOML"),
    ("a.yaml", b"PK\x03\x04", "control character"),
    ("a.yaml", "a: 1".encode("utf-16")[:-1], "control character"),
    ("a.yaml", "```yaml\noptimizer: adam\n```\n", "line 1: .*```yaml"),
    ("a.json", "```json\n{}\n```\n", "line 1: .*```json"),
    ("a.toml", "a = " + "1" * 5000 + "\nb", "too many digits|not valid TOML"),
    ("a.py", "learning_rate = 0.1\n", "never runs code"),
    ("a.config", "#!rnn.py\nlearning_rate = 0.1\n", "never runs code"),
    ("a.yaml", "#" * (MAX_BYTES + 1), "larger than 1,000,000 bytes"),
    ("a.yaml", BOMB, "more than 200,000 values"),
    ("a.yaml", f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 1000}]", "line 2: .*more than 200,000 values"),
    ("a.yaml", CHAIN, "more than 50 levels"),
    ("a.yaml", "a: " + "[" * 400_000, "more than 50 levels"),
    ("a.json", '{"a":' * 100_000, "more than 50 levels"),
    ("a.json", '{"a":' * 60 + "1" + "}" * 60, "more than 50 levels"),
    ("a.json", json.dumps({"a": [0] * 250_000}), "more than 200,000 values"),
    ("a.json", '"' + '\\"' * 400_000, "not valid JSON"),
    ("a.toml", "a = " + "[" * 400_000, "more than 50 levels"),
    ("a.toml", "a." * 400_000 + "a = 1", "more than 50 levels"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[f"{n} {m}" for n, _, m in REFUSED])
def test_refusals_name_the_file_the_line_and_the_cause(name, content, message, write):
    path = write(name, content)
    with pytest.raises(ConfigError, match=message) as caught:
        from_config(path)
    assert str(caught.value).startswith(str(path)) and "\n" not in str(caught.value)


def test_reading_runs_no_code(write, tmp_path):
    path = write("a.yaml", f"optimizer: adam\nx: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']\n")
    with pytest.raises(ConfigError, match=r"line 2: the tag !!python/object/apply:os\.mkdir is not read"):
        from_config(path)
    assert not (tmp_path / "made").exists()


def test_sources_that_are_not_files(write, tmp_path):
    write("train.yaml", "")
    loop = {"optimizer": "sgd"}
    loop["task"] = loop
    for source, message in [
        (tmp_path / "trian.yaml", "no such file. Did you mean 'train.yaml'"),
        (tmp_path, "cannot be read: is a directory"),
        ("optimizer: adam\nlearning_rate: 1", "is not a path"),
        (None, "a file's path or a mapping"),
        (loop, "more than 50 levels"),
    ]:
        with pytest.raises(ConfigError, match=message):
            from_config(source)


def test_apply_settings():
    config = {"A": {"b": 1, "c": 2}, "rate": 0.1, "list": [1]}
    changed = apply_settings(config, ["a.b=1e-3", "rate.schedule=cosine", "x.y=[1, no]", "text=a=b", "z=null"])
    assert changed == {
        "A": {"b": 1e-3, "c": 2},
        "rate": {"schedule": "cosine"},
        "list": [1],
        "x": {"y": [1, False]},
        "text": "a=b",
        "z": None,
    }
    assert config == {"A": {"b": 1, "c": 2}, "rate": 0.1, "list": [1]}
    for setting in ("a", "=1", "a..b=1", "a=", "a=[1", "list.0=2"):
        with pytest.raises(ConfigError, match="--set"):
            apply_settings(config, [setting])
