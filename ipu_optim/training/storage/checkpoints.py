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
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.training.errors import TrainingError, reason
from ipu_optim.training.storage.files import check_links, is_broken_link, remove, replace_text, sync

FORMAT_VERSION = 1
PREFIX = "state"
VERSION_KEY, _RECORD_KEY = "trainer/format_version", "trainer/record"
DAMAGE = (tf.errors.OpError, IndexError, RuntimeError, ValueError)
"""What TensorFlow's reader raises for a damaged checkpoint."""
_MISREAD = re.compile(r"[*?\[\\\udc80-\udcff]")
"""The reader takes a path with these for a pattern, or fails on it since it is not UTF-8."""

Scores = Mapping[str, float]


class Record(NamedTuple):
    """What a checkpoint holds besides variables. It is stored as JSON, so a new field needs a default."""

    step: int
    position: int
    """How many examples the run has used."""
    num_examples: int
    optimizer: str
    config: Mapping[str, Any]
    scores: Scores
    """Those of a validation at this very step, if there was one."""
    score: str = "loss"
    maximize: bool = False
    clock: Mapping[str, int] | None = None
    """The fields of an `epochs.Clock`."""
    averaged: bool = False
    """Whether validations saw an average of the weights."""
    weights: Sequence[str] = ()
    """Their names, in the order in which the stages first use them."""
    rescored: Mapping[str, Scores] | None = None
    """What earlier checkpoints have scored since the validation changed, by the names of their folders."""
    algorithms: str | None = None
    """The optimizer's name, and after each `+` that of another which a group has."""


class Checkpoint(NamedTuple):
    path: Path
    record: Record
    tensors: dict[str, np.ndarray]


class _Damaged(Exception):
    pass


class Checkpoints:
    """Anyone may read. Only the holder of the run folder's lock may call `resume`, `revise` and `save`."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "checkpoints"
        self._revisions = self._folder / "rescored.json"
        """Takes the place of the newest record's `rescored`, until the next checkpoint is written."""
        self._records: dict[Path, Record] = {}

    def paths(self) -> list[Path]:
        """Return the checkpoints, newest first."""
        found = [path for path in self._folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: -step_of(path))

    def scores(self) -> dict[str, Scores]:
        """Return the scores of the checkpoints that have some, newest first, by the names of their folders."""
        return self._scores_with(self._rescored())

    def scores_known_to(self, checkpoint: Checkpoint) -> dict[str, Scores]:
        """Return them as they were when this one was written."""
        return self._scores_with(checkpoint.record.rescored or {})

    def revise(self, scores: Mapping[str, Scores]) -> None:
        """Give checkpoints new scores. They themselves are never written again."""
        replace_text(self._revisions, json.dumps({**self._rescored(), **scores}))

    def ranked(self, score: str, maximize: bool) -> list[tuple[Path, float]]:
        """Return the checkpoints that have this score, with it, best first. Of equals, the older is the better."""
        scored = [(self._folder / name, scores[score]) for name, scores in self.scores().items() if score in scores]
        return sorted(scored, key=lambda entry: (-entry[1] if maximize else entry[1], step_of(entry[0])))

    def newest(self, or_older: bool = False) -> Checkpoint | None:
        """Read the newest checkpoint. If it is damaged, that is an error, or with `or_older` a warning."""
        check_links(self._folder)
        return self._first_whole(self.paths(), or_older)

    def best(self) -> Checkpoint | None:
        """Read the best checkpoint, by the score that the run last went by."""
        newest = self.newest()
        if newest is None:
            return None
        ranked = [path for path, _ in self.ranked(newest.record.score, newest.record.maximize)]
        unreadable = [path for path in self.paths() if path not in self._records]  # Any of them may be the best.
        return self._first_whole([*unreadable, *ranked]) if ranked else None

    def chosen(self, best: bool) -> Checkpoint:
        """Read the best checkpoint or the newest, which must exist."""
        checkpoint = self.best() if best else self.newest()
        if checkpoint is None:
            missing = "checkpoint with a validation score" if best and self.paths() else "checkpoint"
            raise TrainingError(f"{self._folder.parent} has no {missing}. Give the folder of a run that has saved one.")
        return checkpoint

    def read(self, name: str) -> Checkpoint | None:
        """Read the checkpoint in the folder of this name, unless it is damaged."""
        with contextlib.suppress(_Damaged):
            return _read(self._folder / name)
        return None

    def resume(self) -> Checkpoint | None:
        """Read the newest whole checkpoint, and clear the way for those that will follow it."""
        newest = self.newest(or_older=True)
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
        earlier = {each.name for each in self.paths()}
        record = record._replace(rescored={name: s for name, s in self._rescored().items() if name in earlier})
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
        self._revisions.unlink(missing_ok=True)
        best = [path for path, _ in self.ranked(record.score, record.maximize)[:1]]
        for old in self.paths()[max_to_keep:]:
            if old not in best:  # Renamed first, so that no half-removed checkpoint is ever seen.
                remove(old.rename(old.with_name(f".partial-{old.name}")))
                self._records.pop(old, None)

    def _whole_records(self) -> dict[str, Record]:
        """Return the records that can be read, newest first, by the names of their folders."""
        paths = self.paths()
        for path in set(paths) - set(self._records):
            with contextlib.suppress(_Damaged):
                self._records[path] = _read(path, with_tensors=False).record
        return {path.name: self._records[path] for path in paths if path in self._records}

    def _scores_with(self, rescored: Mapping[str, Scores]) -> dict[str, Scores]:
        found = {name: rescored.get(name, record.scores) for name, record in self._whole_records().items()}
        return {name: scores for name, scores in found.items() if scores}

    def _rescored(self) -> Mapping[str, Scores]:
        with contextlib.suppress(FileNotFoundError):
            return json.loads(self._revisions.read_text(encoding="utf-8"))
        return next((record.rescored or {} for record in self._whole_records().values()), {})

    def _first_whole(self, paths: list[Path], or_older: bool = False) -> Checkpoint | None:
        problems: list[str] = []
        for path in paths:
            try:
                checkpoint = _read(path)
            except _Damaged as error:
                if os.path.lexists(path):  # Otherwise a run has just removed it.
                    problems.append(f"{path} is damaged ({error}).")
                continue
            if problems and not or_older:
                fix = "Restore it from a backup, or move it out of the folder to use those that are whole."
                raise TrainingError(f"{' '.join(problems)} {fix}")
            if problems:
                warnings.warn(f"{' '.join(problems)} Using {path.name} instead.", RuntimeWarning, stacklevel=2)
            return checkpoint
        if problems:
            fix = f"No checkpoint is whole: restore one from a backup, or remove {self._folder} to start again."
            raise TrainingError(f"{' '.join(problems)} {fix}")
        return None


def step_of(path: Path) -> int:
    return int(path.name[len("step-") :])


@contextlib.contextmanager
def opened(prefix: Path) -> Iterator[Any]:
    """Yield a reader of any TensorFlow checkpoint."""
    with contextlib.ExitStack() as stack:
        if _MISREAD.search(str(prefix.parent)):
            link = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "folder"
            link.symlink_to(prefix.parent.resolve())
            prefix = link / prefix.name
        yield tf.compat.v1.train.NewCheckpointReader(str(prefix))


def record_in(reader: Any) -> Record:
    fields = json.loads(reader.get_tensor(_RECORD_KEY))
    return Record(**{key: value for key, value in fields.items() if key in Record._fields})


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
                record = record_in(reader)
                keys = sorted(set(reader.get_variable_to_shape_map()) - {VERSION_KEY, _RECORD_KEY})
                return Checkpoint(path, record, {k: np.asarray(reader.get_tensor(k)) for k in keys if with_tensors})
    except DAMAGE as error:
        raise _Damaged(reason(error)) from error
    raise TrainingError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade ipu-optim."
    )
