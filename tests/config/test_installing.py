"""Installing beside a TensorFlow that pip knows by another name."""

import configparser
import re

import pytest
from click.testing import CliRunner

from ipu_optim.cli import main
from tests.shared import ROOT


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("name", "file", "reported"),
    [
        ("tensorflow_gpu", "tensorflow/__init__.py", True),
        ("tensorflow_gpu", "tensorflow_gpu-2.1.0.dist-info/METADATA", False),
        ("tensorflow_probability", "tensorflow_probability/__init__.py", False),
    ],
)
def test_info_reports_two_tensorflows(tmp_path, monkeypatch, name, file, reported):
    folder = tmp_path / f"{name}-2.1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 2.1.0\n")
    (folder / "RECORD").write_text(f"{file},,\n")
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    monkeypatch.syspath_prepend(tmp_path)
    result = CliRunner().invoke(main, ["info"])
    assert result.exit_code == 0
    assert bool(re.search("2 TensorFlows: .*tensorflow-gpu 2.1.0.*pip uninstall", result.output)) == reported


def test_the_manual_lists_every_other_requirement():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = {line for line in setup["options"]["install_requires"].strip().splitlines() if ";" not in line}
    (listed,) = re.findall(
        r"--no-deps \.\npip install (.*)", (ROOT / "docs/start/install.md").read_text(encoding="utf-8")
    )
    assert set(listed.replace("'", "").split()) == {each for each in required if not each.startswith("tensorflow")}
