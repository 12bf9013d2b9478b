"""From a config to the parts of a run: task, data, model, optimizer and programs."""

from __future__ import annotations

import contextlib
import numbers
import random
import sys
import warnings
from typing import Any, ContextManager, Mapping

import numpy as np
import tensorflow as tf

from ipu_optim.backend import api
from ipu_optim.config import loading
from ipu_optim.config.dialects.native import SECTIONS
from ipu_optim.config.translation import Translation
from ipu_optim.errors import ConfigWarning
from ipu_optim.factory import spec_of
from ipu_optim.replicas.workers import Workers
from ipu_optim.schema import Count, convert, refuse
from ipu_optim.step import moving_average
from ipu_optim.training import program, settings, task
from ipu_optim.training.data import Data, Share
from ipu_optim.training.epochs import Clock, paced
from ipu_optim.training.model import Model
from ipu_optim.training.newbob import Newbob
from ipu_optim.training.storage.state import State


class Assembly:
    """Everything that a run needs, set up to go on from `step`, after `position` examples.

    `clock` is that of the run so far, or None for a new run.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        translation: Translation,
        workers: Workers,
        step: int,
        position: int,
        clock: Clock | None,
    ) -> None:
        self.options = options = settings.trainer_options(config)
        self.strategy = api().ipu_strategy.IPUStrategy(enable_dataset_iterators=False)
        _start_afresh(options.seed)
        with self.strategy.scope():
            self.task = task.build(config["task"])
        if options.pipeline:
            self.task = options.pipeline.applied_to(self.task)
        self._check_scores()

        given = {key: value for key, value in config.items() if key not in SECTIONS and value is not None}
        replicas = convert("replicas", given.get("replicas", workers.count), Count)
        if replicas % workers.count:
            refuse("replicas", replicas, f"it counts those of all {workers.count} workers. Give a multiple of that.")
        ipu_config = program.ipu_config(self.task, replicas // workers.count)
        usual_count = program.default_accumulation_count(self.task, ipu_config)
        count = given.setdefault("gradient_accumulation_count", usual_count)
        self.micro_batches = convert("gradient_accumulation_count", count, Count) * replicas // workers.count
        """Per step, in this worker."""
        self.examples_per_step = self.task.batch_size * self.micro_batches * workers.count
        share = Share(workers.index, workers.count, replicas // workers.count)
        self.data = Data(self.task, options.seed, share, options.validation_steps)
        validates = self.task.validation is not None
        new = Clock.new(self.data.num_examples, self.examples_per_step)
        self.clock = clock.resumed(step, new.epoch) if clock else new
        self.plan = settings.Plan.of(options, self.clock.epoch, self.clock.shift, validates=validates)
        self.loop = self.plan.loop(step)

        with self.strategy.scope():
            self.model = Model(self.task, self.data)
            self.newbob = self._newbob(given.get("learning_rate"))
        self._build_optimizer(given, translation)
        own_seed = (options.seed + step * workers.count + workers.index) % 2**31
        tf.random.set_seed(own_seed)  # Ops that cannot follow a stage's seed should differ between workers.
        program.configure(ipu_config, own_seed, skips=self.skips)
        self._position = position

    def trace(self) -> None:
        """Build the programs and the optimizer's state."""
        self.training = self._program(True, self.data.training(self._position))
        self.validation = self.validation_program() if self.plan.validation else None
        self.state = State(self.model.variables, self.function, self.newbob)

    def validation_program(self) -> program.Program:
        return self._program(False, self.data.validation())

    def scored_weights(self) -> ContextManager[None]:
        """Give the model, inside the block, the weights to score and to hand out: their average, if one is kept."""
        return self.function.averaged_weights() if self.averages else contextlib.nullcontext()

    def close(self) -> None:
        for each in filter(None, (self.training, self.validation)):
            each.close()

    def _check_scores(self) -> None:
        if self.options.score not in self.task.scores:
            refuse("trainer.score", self.options.score, f"the task reports {', '.join(self.task.scores)}. Name one.")
        if self.task.validation is None:
            for key, value in self.options.to_config().items():
                if key in ("validation_interval", "validation_steps", "score", "maximize", "newbob"):
                    refuse(f"trainer.{key}", value, "the task has no validation data. Give it some, or remove this.")

    def _newbob(self, rate: Any) -> Newbob | None:
        if not self.options.newbob:
            return None
        if not isinstance(rate, (numbers.Real, str)):
            refuse("learning_rate", rate, "trainer.newbob takes the place of a schedule. Give the first rate.")
        return Newbob(rate, **self.options.newbob.to_config())  # type: ignore[arg-type]

    def _build_optimizer(self, given: dict[str, Any], translation: Translation) -> None:
        outputs = [name if name in task.FOR_THE_OPTIMIZER else None for name in self.task.outputs]
        stated = given.get("outputs", [])
        stated = [stated] if isinstance(stated, str) else stated
        if not isinstance(stated, (list, tuple)) or list(stated) != outputs[: len(stated)]:
            refuse("outputs", stated, f"the task's outputs are {list(self.task.outputs)}. Leave this to the task.")
        clock, epochs = self.clock, self.options.epochs
        lengths = {
            "total_steps": max(1, round(epochs * clock.first_epoch)) if epochs else self.plan.total,
            "num_examples": clock.first_epoch * clock.first_examples_per_step,  # So its epochs are the trainer's.
            "batch_size": clock.first_examples_per_step,
        }
        if given.get("batch_size") == self.examples_per_step:  # The user has kept it up to date.
            del given["batch_size"]
        rate = {"learning_rate": self.newbob.learning_rate} if self.newbob else {}
        native = {**lengths, **given, "outputs": outputs, **rate}
        loaded = loading.build(translation._replace(options=native, warnings=[]))  # Its own were given on reading.
        for message in loaded.warnings:
            warnings.warn(message, ConfigWarning, stacklevel=2)
        self.function = loaded.function
        options = spec_of(self.function).options
        if clock.has_changed:
            ends_in_epochs = bool(epochs) and "total_steps" not in given
            changes = paced(clock, spec_of(self.function), native, ends_in_epochs=ends_in_epochs)
            self.function = loading.build(translation._replace(options={**native, **changes})).function
        self.skips = bool(options.skips or options.skip_norm)
        self.averages = bool(moving_average.slot_for(spec_of(self.function)))
        if self.options.allow_nonfinite_loss and not self.skips:
            refuse("trainer.allow_nonfinite_loss", True, "such a step would ruin the weights. Set skip_nonfinite too.")

    def _program(self, training: bool, dataset: tf.data.Dataset) -> program.Program:
        if training:
            options = program.training_options(self.task, self.function, self.loop)
        else:
            options = program.validation_options(self.task, self.data.validation_rounds)
        return program.Program(self.strategy, self.task, self.model.stages(training), dataset, **options)


def _start_afresh(seed: int) -> None:
    """Give the task the random numbers and the layer names that it would get in a new process."""
    if "keras" in sys.modules or "tf_keras" in sys.modules:
        policy = tf.keras.mixed_precision.global_policy()
        tf.keras.backend.clear_session()
        tf.keras.mixed_precision.set_global_policy(policy)
    random.seed(seed)
    np.random.seed(seed)
    tf.random.set_seed(seed)
