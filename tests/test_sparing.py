"""A program that is planned, audited or timed leaves the user's files as they were."""

import builtins
import contextlib
import io
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.keras.models import save_model

import ipu_optim
from ipu_optim.benchmarking import variant
from ipu_optim.sparing import files_spared

OLD = "a.h5", "a.keras", "a.npy", "a.txt", "empty", ".cache/a.txt", "run/saved_model.pb", "run/a.index"
gfile = tf.io.gfile


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def before(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, OLD):
        path.parent.mkdir(exist_ok=True)
        path.write_text("" if path.name == "empty" else "old")
    return contents()


def model():
    return tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])


def write(opened):
    with opened as file:
        file.write("new")


WRITERS = {
    "open": lambda: write(open(".cache/a.txt", "w")),  # noqa: SIM115
    "pathlib": lambda: Path("empty").write_text("new"),
    "gfile": lambda: write(gfile.GFile("a.txt", "a")),
    "copy": lambda: shutil.copyfile("a.h5", "empty"),
    "numpy": lambda: np.save("a.npy", [1]),
    "h5py": lambda: h5py.File("a.h5", "w").close(),
    "save_model": lambda: tf.keras.models.save_model(model(), "a.h5"),
    "imported earlier": lambda: save_model(model(), "a.keras"),
    "saved_model": lambda: tf.saved_model.save(tf.Module(), "run"),
    "export": lambda: getattr(model(), "export", model().save)("run"),
    "checkpoint": lambda: tf.train.Checkpoint(x=tf.Variable(1)).write("run/a"),
}
LOSSES = {
    "remove": lambda: os.remove("empty"),
    "replace": lambda: os.replace("a.h5", "b.h5"),
    "rmtree": lambda: shutil.rmtree("run", ignore_errors=True),
    "truncate": lambda: os.truncate("a.txt", 0),
    "os.open": lambda: os.open("a.txt", os.O_WRONLY | os.O_TRUNC),
    "FileIO": lambda: io.FileIO("a.txt", "w"),
    "gfile.remove": lambda: gfile.remove("a.txt"),
    "gfile.rmtree": lambda: gfile.rmtree("run"),
    "gfile.rename": lambda: gfile.rename("a.h5", "a.txt", overwrite=True),
    "gfile.copy": lambda: gfile.copy("a.h5", "empty", overwrite=True),
}


@pytest.mark.parametrize("way", [*WRITERS, *LOSSES])
def test_no_old_file_changes(before, way):
    refused = pytest.raises(PermissionError, match="would delete or replace")
    with files_spared(), refused if way in LOSSES else contextlib.nullcontext():
        {**WRITERS, **LOSSES}[way]()
    assert contents() == before


def test_a_program_reads_what_it_wrote_and_may_delete_its_own_files(before):
    stock_open = builtins.open
    with files_spared():
        write(gfile.GFile("a.txt", "a"))
        assert gfile.GFile("a.txt").read() == Path("a.txt").read_text() == "oldnew"
        os.close(os.open("empty", os.O_RDWR))  # As for a lock.
        os.mkdir("new")
        shutil.copy2("a.h5", "new/a.h5")
        shutil.rmtree("new")
    assert (contents(), builtins.open, io.open) == (before, stock_open, stock_open)
    write(gfile.GFile("a.txt", "a"))
    os.remove("a.h5")
    assert (contents()["a.txt"], "a.h5" in contents()) == (b"oldnew", False)


def test_a_cache_is_free_unless_the_program_works_in_it(before, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath(".cache"))
    with files_spared():
        Path(".cache/a.txt").write_text("new")
    monkeypatch.chdir(".cache")
    with files_spared():
        Path("a.txt").write_text("newer")
    assert contents() == {"a.txt": b"new"}


@pytest.mark.parametrize(
    "tool",
    [ipu_optim.plan, ipu_optim.audit, lambda program: variant.measure(program, None, seconds=1)],
    ids=["plan", "audit", "bench"],
)
def test_each_tool_spares_them(before, tool):
    with pytest.raises(PermissionError):
        tool(lambda: [WRITERS["save_model"](), WRITERS["pathlib"](), LOSSES["rmtree"]()])
    assert contents() == before
