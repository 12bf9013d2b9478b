"""The checkpoints of a run folder: TensorFlow's tensor bundles, each in a folder that appears all at once."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np
import tensorflow as tf

from ipu_optim.training.errors import TrainingError, reason
from ipu_optim.training.storage.files import check_links, is_broken_link, remove, sync

FORMAT_VERSION = 1
PREFIX = "state"
VERSION_KEY, _RECORD_KEY = "trainer/format_version", "trainer/record"
DAMAGE = (tf.errors.OpError, IndexError, RuntimeError, ValueError)
"""What TensorFlow's reader raises for a damaged checkpoint."""
_MISREAD = re.compile(r"[*?\[\\\udc80-\udcff]")
"""The reader takes a path with these for a pattern, or fails on it since it is not UTF-8."""


class Record(NamedTuple):
    """What a checkpoint holds besides variables. It is stored as JSON, so a new field needs a default."""

    step: int
    position: int
    """How many examples the run has used."""
    num_examples: int
    optimizer: str
    config: Mapping[str, Any]
    scores: Mapping[str, float]
    """Those of a validation at this very step, if there was one."""
    score: str = "loss"
    maximize: bool = False
    clock: Mapping[str, int] | None = None
    """The fields of an `epochs.Clock`."""
    averaged: bool = False
    """Whether validations saw an average of the weights."""


class Checkpoint(NamedTuple):
    path: Path
    record: Record
    tensors: dict[str, np.ndarray]


class _Damaged(Exception):
    pass


class Checkpoints:
    """Anyone may read. Only the holder of the run folder's lock may call `resume` and `save`."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "checkpoints"
        self._records: dict[Path, Record] = {}

    def paths(self) -> list[Path]:
        """Return the checkpoints, newest first."""
        found = [path for path in self._folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: -int(path.name[5:]))

    def ranked(self, score: str, maximize: bool) -> list[tuple[Path, Record]]:
        """Return the checkpoints that have this score, best first. Of equals, the older is the better."""
        for path in set(self.paths()) - set(self._records):
            with contextlib.suppress(_Damaged):
                self._records[path] = _read(path, with_tensors=False).record
        scored = [(path, self._records[path]) for path in reversed(self.paths()) if path in self._records]
        scored = [(path, record) for path, record in scored if score in record.scores]
        return sorted(scored, key=lambda entry: entry[1].scores[score], reverse=maximize)

    def newest(self) -> Checkpoint | None:
        """Read the newest checkpoint that is whole, and warn of those that are not."""
        check_links(self._folder)
        return self._first_whole(self.paths())

    def best(self) -> Checkpoint | None:
        """Read the best checkpoint, by the score that the run last went by."""
        newest = self.newest()
        if newest is None:
            return None
        return self._first_whole([path for path, _ in self.ranked(newest.record.score, newest.record.maximize)])

    def resume(self) -> Checkpoint | None:
        """Read the newest whole checkpoint, and clear the way for those that will follow it."""
        newest = self.newest()
        for path in self._folder.glob(".partial-*"):
            remove(path)
        for path in self.paths()[: self.paths().index(newest.path)] if newest else []:
            aside = path.with_name(f"{path.name}.damaged")
            remove(aside)
            path.rename(aside)
        return newest

    def save(self, record: Record, variables: Mapping[str, tf.Variable], max_to_keep: int) -> None:
        """Write a checkpoint, and only then remove those that are neither among the newest nor the best."""
        path = self._folder / f"step-{record.step:08d}"
        partial = path.with_name(f".partial-{path.name}")
        values = {VERSION_KEY: FORMAT_VERSION, _RECORD_KEY: json.dumps(record._asdict()), **variables}
        try:
            partial.mkdir(parents=True)
            with tf.device("/device:CPU:0"):
                tf.raw_ops.SaveV2(
                    prefix=os.fsencode(partial / PREFIX),
                    tensor_names=list(values),
                    shape_and_slices=[""] * len(values),
                    tensors=[tf.convert_to_tensor(value) for value in values.values()],
                )
            for written in (*partial.iterdir(), partial):
                sync(written)
            partial.rename(path)
            sync(self._folder)
        except (OSError, tf.errors.OpError, UnicodeDecodeError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise TrainingError(
                f"Step {record.step} could not be saved in {self._folder}: {reason(error)}. The earlier checkpoints "
                "are untouched. If the disk is full, free some space and run the same command again."
            ) from error
        self._records[path] = record
        best = [path for path, _ in self.ranked(record.score, record.maximize)[:1]]
        for old in self.paths()[max_to_keep:]:
            if old not in best:  # Renamed first, so that no half-removed checkpoint is ever seen.
                remove(old.rename(old.with_name(f".partial-{old.name}")))
                self._records.pop(old, None)

    def _first_whole(self, paths: list[Path]) -> Checkpoint | None:
        problems: list[str] = []
        for path in paths:
            try:
                checkpoint = _read(path)
            except _Damaged as error:
                problems.append(f"{path} is damaged ({error}).")
                continue
            if problems:
                warnings.warn(f"{' '.join(problems)} Using {path.name} instead.", RuntimeWarning, stacklevel=2)
            return checkpoint
        if problems:
            fix = f"No checkpoint is whole: restore one from a backup, or remove {self._folder} to start again."
            raise TrainingError(f"{' '.join(problems)} {fix}")
        return None


@contextlib.contextmanager
def opened(prefix: Path) -> Iterator[Any]:
    """Yield a reader of any TensorFlow checkpoint."""
    with contextlib.ExitStack() as stack:
        if _MISREAD.search(str(prefix.parent)):
            link = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "folder"
            link.symlink_to(prefix.parent.resolve())
            prefix = link / prefix.name
        yield tf.compat.v1.train.NewCheckpointReader(str(prefix))


def _read(path: Path, with_tensors: bool = True) -> Checkpoint:
    """Reading a tensor checks it against its checksum."""
    files = list(path.glob(f"{PREFIX}.*"))
    for link in filter(is_broken_link, [path, *files]):
        raise _Damaged(f"{link.name} is a symbolic link to {os.readlink(link)}, which does not exist")
    for file in files:
        file.open("rb").close()  # A file that this user may not read is not damaged.
    try:
        with opened(path / PREFIX) as reader:
            version = int(reader.get_tensor(VERSION_KEY))
            if version <= FORMAT_VERSION:
                fields = json.loads(reader.get_tensor(_RECORD_KEY))
                record = Record(**{key: value for key, value in fields.items() if key in Record._fields})
                keys = sorted(set(reader.get_variable_to_shape_map()) - {VERSION_KEY, _RECORD_KEY})
                return Checkpoint(path, record, {k: np.asarray(reader.get_tensor(k)) for k in keys if with_tensors})
    except DAMAGE as error:
        raise _Damaged(reason(error)) from error
    raise TrainingError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade ipu-optim."
    )
