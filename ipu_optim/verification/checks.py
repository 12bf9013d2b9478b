"""The checks, and the weights that each should end with.

The model's loss is linear in its two weights, so that the data are its gradients.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

import ipu_optim
from ipu_optim.spec import catalog
from ipu_optim.verification import reference

UPDATES, MICRO_BATCHES = 6, 4
SHAPES = (8, 8), (40,)  # Large enough for their state to be offloaded, where the IPU has remote memory.
_RATE, _DECAY = 0.1, 0.8


class Check(NamedTuple):
    name: str
    optimizer: str
    own_options: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}
    pipeline_options: Mapping[str, Any] = {}
    replicas: int = 1
    dtype: str = "float32"
    graph_mode: bool = False
    infinite_in: int | None = None
    """The update in which one micro-batch of one replica has an infinite gradient."""
    skipped: Sequence[int] = ()
    stochastic_rounding: bool = False
    small_updates: bool = False
    """Whether each update is less than half of a float16 step, which rounding to nearest would lose."""

    def function(self) -> Any:
        return ipu_optim.get(self.optimizer)(
            learning_rate={"schedule": "exponential", "initial": _RATE, "decay_rate": _DECAY, "decay_steps": 1},
            gradient_accumulation_count=MICRO_BATCHES,
            replicas=self.replicas,
            **{"loss_scale": 512, **self.own_options, **self.options},
        )

    @property
    def tolerance(self) -> float:
        """The largest error allowed, as a share of the distance that the weights should move."""
        if self.is_statistical:
            return 0.35  # Five standard errors.
        return 1e-3 if self.dtype == "float32" else 1e-2

    @property
    def is_statistical(self) -> bool:
        """Whether only the mean over the elements can be right."""
        return self.small_updates and not self.options.get("master_weights")


class Data(NamedTuple):
    initial: list[np.ndarray]
    gradients: list[np.ndarray]
    """For each weight, by update and then by micro-batch, those of all replicas together."""
    tokens: np.ndarray


def all_checks() -> list[Check]:
    """Return a check for each optimizer, with a loss scale, accumulation and a schedule, and one for each feature."""
    decay = {"weight_decay": 0.1}
    own = {
        **dict.fromkeys(["adamw", "lamb", "lion", "muon", "schedule_free_adamw"], decay),
        "adafactor": {**decay, "min_dim_size_to_factor": min(SHAPES[0])},
        "lars": {**decay, "trust_coefficient": 0.1},
    }
    own = {name: options for name, options in own.items() if _has_formula(name)}
    clip, skip = {"clip_norm": 1.0}, {"skip_nonfinite": True}
    weighted = {"outputs": ("loss", "weight")}
    sharding = {"replicated_optimizer_state_sharding": True}
    rounded: dict[str, Any] = {"dtype": "float16", "stochastic_rounding": True}
    narrow = {"gradient_dtype": "float16", "loss_scale": "auto", "master_weights": True, **weighted, **clip}
    return [
        *(Check(name, name, own.get(name, {})) for name in ipu_optim.available()),
        Check("graph-mode", "adam", graph_mode=True),
        Check("clipping", "sgdm", options={**clip, "clip_value": 0.1}),
        Check("weighted-mean", "sgdm", options=weighted),
        Check("outlining", "lamb", options={"outline_updates": True}),
        Check("skipping", "adam", options=skip, infinite_in=2, skipped=[2]),
        Check("float16", "adam", options={"master_weights": True}, dtype="float16"),
        # The largest gradients are near 1.5, so they overflow at the first two scales.
        Check("float16-overflow", "sgdm", options={"loss_scale": {"initial": 2**17}}, dtype="float16", skipped=[0, 1]),
        Check("rounding", "sgd", options={"master_weights": False}, small_updates=True, **rounded),
        Check("rounding-master", "sgd", options={"master_weights": True}, small_updates=True, **rounded),
        Check("float16-gradients", "sgdm", options=narrow, replicas=2, **rounded),
        Check("replicas", "sgdm", options=weighted, replicas=2),
        Check("replicas-skipping", "sgdm", options={**clip, **skip}, replicas=2, infinite_in=2, skipped=[2]),
        Check("state-sharding", "adam", options=skip, pipeline_options=sharding, replicas=2),
        Check("sharded-norms", "lamb", own["lamb"], pipeline_options=sharding, replicas=2),
    ]


def data_for(check: Check) -> Data:
    random, window = np.random.RandomState(0), (UPDATES, MICRO_BATCHES * check.replicas)
    gradients = [random.uniform(-1.5, 1.5, (*window, *shape)).astype(np.float32) for shape in SHAPES]
    if check.infinite_in is not None:
        gradients[-1][check.infinite_in, -1, 0] = np.inf
    initial = [random.uniform(-1, 1, shape).astype(check.dtype) for shape in SHAPES]
    if check.small_updates:
        initial, gradients = (
            [np.full_like(w, 1.5) for w in initial],
            [((12 + g) / 3000).astype(np.float32) for g in gradients],
        )
    return Data(initial, gradients, random.randint(1, 9, window).astype(np.float32))


def expected_weights(check: Check, data: Data) -> list[np.ndarray]:
    """Return the right weights. Those of an optimizer that has no formula here come from a run on the host."""
    updates = []
    for update in (update for update in range(UPDATES) if update not in check.skipped):
        shares = data.tokens[update] if "outputs" in check.options else None
        means = [np.average(gradient[update].astype(np.float64), 0, shares) for gradient in data.gradients]
        size = np.sqrt(sum(np.sum(mean**2) for mean in means))
        factor, limit = min(1, check.options.get("clip_norm", np.inf) / size), check.options.get("clip_value", np.inf)
        updates.append([np.clip(mean * factor, -limit, limit) for mean in means])
    rates = _RATE * _DECAY ** np.arange(len(updates))
    if not _has_formula(check.optimizer):
        return _trained_on_host(check, data.initial, updates)
    return [
        reference.trained(check.optimizer, weight, zip(rates, gradients), **check.own_options)
        for weight, gradients in zip(data.initial, zip(*updates))
    ]


def _has_formula(name: str) -> bool:
    """Another package may have taken a built-in's name for a different algorithm."""
    ipu_optim.available()  # This registers the built-ins.
    try:
        return name in reference.FORMULAS and catalog.is_built_in(catalog.find(name).builder)
    except ipu_optim.ConfigError:  # Its entry point does not load, which its own check reports.
        return False


def _trained_on_host(check: Check, initial: Sequence[np.ndarray], updates: Sequence[Any]) -> list[np.ndarray]:
    plain = ipu_optim.from_config(check.function().to_config(), gradient_accumulation_count=1, loss_scale=1)
    weights, optimizer = [tf.Variable(value) for value in initial], plain.optimizer()
    for gradients in updates:
        optimizer.apply_gradients(zip((tf.constant(gradient, tf.float32) for gradient in gradients), weights))
    return [weight.numpy() for weight in weights]
