"""The backend switch."""

import importlib
import sys

import pytest

import ipu_optim
from ipu_optim import ConfigError
from ipu_optim.errors import BackendError
from tests.sdk import stand_in

MODEL = "--max_compilation_threads=2 --use_ipu_model"


@pytest.fixture
def no_sdk(tmp_path):
    """A fresh choice, with an empty folder in which TensorFlow would find an SDK."""
    with stand_in.searched_in(tmp_path):
        yield tmp_path


@pytest.mark.parametrize(
    ("forced", "flags", "right"),
    [("", "", "ipu"), ("", MODEL, "ipu_model"), ("IPU", "", "ipu"), ("ipu_model", MODEL, "ipu_model")],
)
def test_the_sdk_is_used_where_there_is_one(sdk, monkeypatch, forced, flags, right):
    monkeypatch.setenv("IPU_OPTIM_BACKEND", forced)
    monkeypatch.setenv("TF_POPLAR_FLAGS", flags)
    assert ipu_optim.backend() == right and ipu_optim.ipu is sdk


def test_the_fallback_can_be_forced_beside_an_sdk(sdk, monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_BACKEND", "cpu")
    assert ipu_optim.backend() == "cpu" and ipu_optim.ipu.__name__ == "ipu_optim.cpu.ipu"


@pytest.mark.parametrize(("forced", "flags", "fix"), [("ipu", MODEL, "Remove"), ("ipu_model", "", "Add")])
def test_hardware_and_the_model_do_not_stand_in_for_each_other(sdk, monkeypatch, forced, flags, fix):
    monkeypatch.setenv("IPU_OPTIM_BACKEND", forced)
    monkeypatch.setenv("TF_POPLAR_FLAGS", flags)
    with pytest.raises(BackendError, match=f"{fix} --use_ipu_model"):
        ipu_optim.backend()


def test_install_leaves_an_sdk_alone(sdk):
    ipu_optim.install()
    assert importlib.import_module(stand_in.NAME) is sdk
    assert sys.modules[f"{stand_in.NAME}.pipelining_ops"] is sdk.pipelining_ops


def test_without_an_sdk_the_fallback_is_used(no_sdk):
    assert ipu_optim.backend() == "cpu"


@pytest.mark.parametrize("forced", ["ipu", "ipu_model"])
def test_a_missing_sdk_is_never_replaced_silently(no_sdk, monkeypatch, forced):
    monkeypatch.setenv("IPU_OPTIM_BACKEND", forced)
    with pytest.raises(BackendError, match="needs Graphcore's TensorFlow"):
        ipu_optim.backend()


@pytest.mark.parametrize("action", [ipu_optim.backend, ipu_optim.install])
def test_a_broken_sdk_is_never_replaced_silently(no_sdk, action):
    (no_sdk / "ipu.py").write_text("import libpvti")
    with pytest.raises(BackendError, match=r"libpvti.*enable script"):
        action()
    assert stand_in.NAME not in sys.modules


def test_a_tensorflow_that_cannot_find_poplar(no_sdk, monkeypatch):
    (no_sdk / "tensorflow.py").write_text("raise ImportError('libpoplar.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(no_sdk)
    monkeypatch.delitem(sys.modules, "tensorflow")
    with pytest.raises(BackendError, match="enable script"):
        ipu_optim.backend()


def test_an_unknown_backend(no_sdk, monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_BACKEND", "ipumodel")
    with pytest.raises(ConfigError, match="Did you mean 'ipu_model'"):
        ipu_optim.backend()
