"""A run's config: its sections, the trainer's options, and the numbers of steps that follow from them."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Optional

from ipu_optim import passwords, schema
from ipu_optim.config import loading, reading
from ipu_optim.config.document import Place
from ipu_optim.config.overrides import apply_settings
from ipu_optim.config.refusals import raise_if_any
from ipu_optim.config.translation import Translation, translate
from ipu_optim.errors import ConfigError, ConfigWarning
from ipu_optim.schema import Count, Positive, Steps, option, refuse
from ipu_optim.training import newbob, pipeline_settings, task

Source = Optional[reading.Source]

_DEFAULT_CONFIG = {"optimizer": "adam", "learning_rate": 0.003}
_SPELLED_OUT_FIRST = ("task=", "task.", "trainer.newbob")
"""These sections may be written as one name, which a setting inside them must not replace."""
_DEFAULT_STEPS, _DEFAULT_LOOP = 1000, 10


def _newbob(key: str, value: Any) -> newbob.Rule | None:
    return None if value is None else newbob.parse(key, value)


@dataclass(frozen=True)
class TrainerOptions(schema.Settings):
    train_steps: Optional[Count] = option(None, "How many updates to make, skipped ones included.")
    epochs: Optional[Positive] = option(None, "How many passes over the data to make instead.")
    steps_per_loop: Optional[Count] = option(None, "The most steps that the device runs on its own.")
    summary_interval: Count = option(100, "Steps between entries in the logs.")
    validation_interval: Optional[Count] = option(None, "Steps between validations.")
    validation_steps: Optional[Count] = option(None, "The most micro-batches that a validation reads.")
    checkpoint_interval: Count = option(1000, "Steps between checkpoints.")
    max_to_keep: Count = option(5, "How many of the newest checkpoints stay, besides the best.")
    score: str = option("loss", "The output that decides which checkpoint and trial is best, and drives Newbob.")
    maximize: bool = option(False, "Whether a higher score is better.")
    newbob: Any = option(None, "Newbob's mode, or its options.", parser=_newbob)
    pipeline: Any = option(None, "Options of the pipeline, in place of the task's own.", parser=pipeline_settings.parse)
    seed: Steps = option(0, "Seeds the initial weights, the order of the data, and the stages.")
    initial_checkpoint: Optional[str] = option(None, "Where a new run takes its weights from.")
    keep_moments: bool = option(True, "Whether it also takes the optimizer's moments, if there are any.")
    allow_nonfinite_loss: bool = option(False, "Go on after a non-finite loss, whose update is skipped.")
    debug_nonfinite: bool = option(False, "Run step by step, to name the first tensor that is not finite.")

    def __post_init__(self) -> None:
        if self.train_steps and self.epochs:
            refuse("trainer.epochs", self.epochs, "train_steps is set too; keep one of them.")
        if not self.keep_moments and not self.initial_checkpoint:
            refuse("trainer.keep_moments", False, "there is no initial_checkpoint. Give one, or remove this.")


class Plan(NamedTuple):
    """A run's lengths, in steps."""

    epoch: int
    total: int
    validation: int | None
    validation_offset: int
    """Validations come this many steps after the multiples of their interval."""
    options: TrainerOptions

    @classmethod
    def of(cls, options: TrainerOptions, epoch: int, shift: int, *, validates: bool) -> Plan:
        """`epoch` and `shift` are those of an `epochs.Clock`."""
        total = options.train_steps or _DEFAULT_STEPS
        if options.epochs:
            total = max(1, round(options.epochs * epoch) - shift)
        if not validates:
            return cls(epoch, total, None, 0, options)
        if options.validation_interval or not (options.epochs or options.newbob):
            return cls(epoch, total, options.validation_interval or _DEFAULT_STEPS, 0, options)
        return cls(epoch, total, epoch, -shift % epoch, options)

    def validates_at(self, step: int) -> bool:
        return bool(self.validation and step % self.validation == self.validation_offset)

    def loop(self, start: int) -> int:
        """Return the length of a loop. An IPU compiles it in, so one length must reach every stop."""
        options = self.options
        if options.debug_nonfinite:
            return 1
        intervals = options.summary_interval, options.checkpoint_interval, self.validation or 0, self.validation_offset
        common = functools.reduce(math.gcd, [start, self.total, *(n for n in intervals if n < self.total)])
        return next(n for n in range(min(common, options.steps_per_loop or _DEFAULT_LOOP), 0, -1) if common % n == 0)


def load(
    source: Source, settings: Iterable[str] = (), steps: int | None = None, ignore: Iterable[str] = ()
) -> tuple[dict[str, Any], Translation]:
    """Read a config in any dialect. Return it as a native one, whose `task` and `trainer` are mappings.

    The translation that comes with it knows where each option was written.
    """
    settings = [settings] if isinstance(settings, str) else list(settings)
    later = [setting for setting in settings if setting.startswith(_SPELLED_OUT_FIRST)]
    translation = translate(
        _DEFAULT_CONFIG if source is None else source, [s for s in settings if s not in later], ignore=ignore
    )
    raise_if_any(loading.refusals_of(translation))
    for message in translation.warnings:
        warnings.warn(message, ConfigWarning, stacklevel=3)
    with blaming(source):
        config = with_sections({**translation.options, **translation.sections})
        for setting in later:
            config = with_sections(apply_settings(config, [setting]))
        for key, value in config["task"].items():
            if passwords.is_masked(value, key):
                raise ConfigError(f"task.{key} has a mask in place of its password. Give it with --set task.{key}=...")
        beside = [Path(translation.source).parent] if translation.source else []
        config["task"]["name"] = task.anchor(config["task"]["name"], [*beside, Path.cwd()])
    trainer = config["trainer"]
    if steps is not None:
        trainer.pop("epochs", None)
        trainer["train_steps"] = steps
    if config.get("total_steps") and trainer.get("train_steps") is None and trainer.get("epochs") is None:
        trainer["train_steps"] = config["total_steps"]
    return config, translation


@contextlib.contextmanager
def blaming(source: Source) -> Iterator[None]:
    """Put a config file's name in front of the errors that come of it."""
    try:
        yield
    except ConfigError as error:
        if source is None or isinstance(source, Mapping) or error.source:
            raise
        raise Place(os.fspath(source)).blamed(error) from error


def with_sections(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which `task` and `trainer` are spelled out."""
    section = config.get("task") or {}
    trainer = config.get("trainer") or {}
    if not isinstance(trainer, Mapping):
        refuse("trainer", trainer, "expected a mapping, such as {train_steps: 1000}.")
    if isinstance(trainer.get("newbob"), str):
        trainer = {**trainer, "newbob": {"mode": trainer["newbob"]}}
    section = {"name": "text", **section} if isinstance(section, Mapping) else {"name": section}
    return {**config, "task": section, "trainer": dict(trainer)}


def trainer_options(config: Mapping[str, Any]) -> TrainerOptions:
    return schema.parse_record(TrainerOptions, "trainer", config["trainer"])


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a config as dotted keys and plain data, for storing: without secrets, or this machine's folders."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and not passwords.is_secret(key):
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = passwords.hidden(_plain(value), key)
    if not prefix and "task.name" in flat:
        flat["task.name"] = os.path.basename(flat["task.name"])
    return flat


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Say how two flattened configs differ, in anything but a password."""
    before = flattened(before)  # An older version may have stored secrets.
    keys = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return "; ".join(f"{key} was {before.get(key, 'unset')} and is {now.get(key, 'unset')}" for key in keys)


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, (str, int, float)):
        return value
    return getattr(value, "__name__", type(value).__name__)
