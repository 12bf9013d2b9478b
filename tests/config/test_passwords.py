"""A password in a URL is in nothing that a command prints."""

import json
import stat

import pytest
import yaml
from click.testing import CliRunner

import ipu_optim
from ipu_optim.cli import main

PIECES = ("Hun7", "ter2")
URLS = {
    "plain": "pg://me:Hun7ter2@db/x",
    "at": "pg://me:Hun7@ter2@db/x",
    "odd": "pg://me@corp:Hun7/? ter2@db/x",
    "long": f"postgresql+psycopg2://me:Hun7{'x' * 90}ter2@db/x",
    "query": "pg://me@db:5432/x?password=Hun7@ter2&sslmode=require",
    "odbc": "ms:///?odbc_connect=UID%3Dme%3BPWD%3DHun7ter2",
    "slash": "pg:/me:Hun7ter2@db/x",
}
START = "optimizer: sgd\nlearning_rate: 1\n"
MISTAKES = {
    "section": ("a.yaml", START + "tunee: {storage: 'URL'}", "tunee"),
    "key": ("a.yaml", START + "storage: URL", "storage"),
    "value": ("a.yaml", START + "clip_norm: URL", "clip_norm"),
    "twice": ("a.yaml", START + "tune: {storage: 'URL'}\ntune: {storage: 'URL2'}", "set twice"),
    "no_mapping": ("a.yaml", "URL", "expected a mapping"),
    "yaml": ("a.yaml", START + "tune:\n\ts: URL", "not valid YAML"),
    "json": ("a.json", '{"a": 1 "s": "URL"}', "not valid JSON"),
    "json_unquoted": ("a.json", '{"s": URL}', "not valid JSON"),
    "toml": ("a.toml", "s = URL", "not valid TOML"),
    "toml_twice": ("a.toml", "s = 1\ns = 'URL'", "a key twice"),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.yaml").write_text(START)


def printed(*arguments):
    output = CliRunner().invoke(main, arguments, catch_exceptions=False).output
    assert not any(piece in output for piece in PIECES), output
    return output


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_file(tmp_path, mistake):
    name, text, message = MISTAKES[mistake]
    for url in URLS.values():
        (tmp_path / name).write_text(text.replace("URL", url))
        assert message in printed("explain", name)
        with pytest.raises(ipu_optim.ConfigError) as caught:
            ipu_optim.from_config(name)
        assert not any(piece in str(caught.value) for piece in PIECES)


@pytest.mark.parametrize("password", [r"Hun7\qter2", 'Hun7"ter2'])
def test_json_that_breaks_inside_the_password(tmp_path, password):
    (tmp_path / "a.json").write_text(f'{{"storage": "pg://me:{password}@db/x"}}')
    assert "***@db/x" in printed("explain", "a.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "tune.storage:URL"], "key=value"),
        (["--set", "tune.storage='URL"], "not valid YAML"),
        (["--set", "storage=URL"], "storage"),
        (["--set", "tune.storage", "URL"], "extra argument"),
    ],
)
def test_a_mistake_on_the_command_line(arguments, message):
    for kind in "plain", "at", "query":
        assert message in printed("explain", "good.yaml", *(each.replace("URL", URLS[kind]) for each in arguments))


def test_a_config_is_printed_without_it():
    harmless = ["sqlite:////a:b@c/x.db", "http://host:80/x?y=1", "pg://me@db:5432/x", "folder/task.py:build"]
    settings = [f"--set=tune.storage={URLS['at']}", f"--set=task.urls={json.dumps([*harmless, *URLS.values()])}"]
    config = json.loads(printed("explain", "--json", "good.yaml", *settings))["config"]
    assert (config["tune"]["storage"], config["task"]["urls"][:4]) == ("pg://me:***@db/x", harmless)
    converted = printed("convert", "good.yaml", *settings)
    assert "storage: pg://me:***@db/x" in converted
    assert "--output writes a file that keeps it" in converted
    printed("explain", "good.yaml", *settings)


def test_a_converted_file_keeps_it_for_its_owner(tmp_path):
    printed("convert", "good.yaml", f"--set=tune.storage={URLS['plain']}", "--output=new.yaml")
    assert yaml.safe_load((tmp_path / "new.yaml").read_text())["tune"]["storage"] == URLS["plain"]
    assert stat.S_IMODE((tmp_path / "new.yaml").stat().st_mode) == 0o600


@pytest.mark.parametrize("key", ["password", "db_password", "API-Key", "token", "hf_token", "client_secret"])
def test_a_secret_is_known_by_its_key(tmp_path, key):
    setting = f"--set=task.{key}=Hun7ter2"
    config = json.loads(printed("explain", "--json", "good.yaml", setting, "--set=task.pad_token=<pad>"))["config"]
    assert config["task"] == {key: "***", "pad_token": "<pad>"}
    assert "no option" in printed("explain", "good.yaml", f"--set={key}=Hun7ter2")
    assert "not valid YAML" in printed("explain", "good.yaml", f"--set=task.{key}='Hun7 ter2")
    for name, text in {"a.yaml": f"task:\n\t{key}: Hun7ter2", "a.json": f'{{"{key}":"Hun7ter2" 1}}'}.items():
        (tmp_path / name).write_text(text)
        assert "is not valid" in printed("explain", name)
    (tmp_path / "a.yaml").write_text(f"{key}: Hun7\n{key}: ter2")
    assert "set twice" in printed("explain", "a.yaml")
