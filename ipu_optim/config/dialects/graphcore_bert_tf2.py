"""Graphcore's TensorFlow 2 BERT: nested JSON, for pretraining, SQuAD and GLUE."""

from __future__ import annotations

import math
from typing import Any, Mapping

from ipu_optim.config.dialects._evidence import Fit, has_any
from ipu_optim.config.dialects._shared import Share, apps_patterns, passed_total
from ipu_optim.config.document import lookup
from ipu_optim.config.section import Declaration, Request, Section, Traced, argument
from ipu_optim.schema import REQUIRED, Count, NonNegative, Positive

SETTINGS: Declaration = {
    "total_num_train_samples": (Count, None),
    "num_epochs": (Count, None),
    "max_seq_length": (Count, None),
    "global_batches_per_log": (Count, 1),
    "use_outlining": (bool, True),
}
_BATCH: Declaration = dict.fromkeys(("micro_batch_size", "replicas", "grad_acc_steps_per_replica"), (Count, REQUIRED))
_OPTIMIZER: Declaration = {
    "name": (str, REQUIRED),
    "weight_decay_rate": (NonNegative, REQUIRED),
    "loss_scaling": (Positive, 1),
    "learning_rate": (Any, None),
}
_RATE: Declaration = {
    "schedule_name": (str, REQUIRED),
    "max_learning_rate": (NonNegative, REQUIRED),
    "warmup_frac": (Share, REQUIRED),
}
_PRETRAINING_SAMPLES = {128: 460_849_152, 384: 34_239_360, 512: 34_239_360}
_FLOOR = 1e-7


def recognises(data: Mapping[Any, Any]) -> Fit:
    optimizer = lookup(data, "optimizer_opts")
    has_rate = has_any(lookup(optimizer, "learning_rate"), "max_learning_rate", "warmup_frac")
    has_batch = has_any(lookup(data, "global_batch"), "grad_acc_steps_per_replica")
    return Fit.SURE if has_rate or (has_batch and has_any(optimizer, "weight_decay_rate")) else Fit.NO


def translate(config: Section, request: Request) -> dict[str, Any]:
    config.declare({**SETTINGS, **dict.fromkeys(("optimizer_opts", "global_batch"), (Any, None))}).check_open()
    optimizer = config.section("optimizer_opts").declare(_OPTIMIZER).check_closed().check_complete()
    batch = config.section("global_batch").declare(_BATCH).check_closed().check_complete()
    name = optimizer.optimizer("name", ("adamw", "lamb"), request)
    pretrains = "num_epochs" not in config
    if not pretrains and optimizer["loss_scaling"] != 1:
        optimizer.warn("loss_scaling", "is not used, as in the app: only pretraining, with no num_epochs, reads it.")
    sharding = config.section("ipu_config").declare({"replicated_tensor_sharding": (bool, False)})
    outlines = pretrains and config["use_outlining"] and not sharding["replicated_tensor_sharding"]
    return {
        "optimizer": optimizer.trace(name, "name"),
        **_algorithm(optimizer, name),
        **({} if request.has_rate else _rate(optimizer.section("learning_rate"), config, batch, request)),
        "loss_scale": optimizer.take("loss_scaling") if pretrains else 1,
        "gradient_accumulation_count": batch.take("grad_acc_steps_per_replica"),
        "replicas": batch.take("replicas"),
        "gradient_dtype": "float16",
        "outline_updates": config.trace(True, "use_outlining") if outlines else None,
    }


def _algorithm(optimizer: Section, name: str | None) -> dict[str, Any]:
    decay = optimizer.take("weight_decay_rate")
    options = {"epsilon": 1e-6, "weight_decay": decay}
    if name == "lamb":
        spared = {"exclude_from_weight_decay": apps_patterns(["bias", "beta"])} if decay.value else {}
        return {**options, **spared, "exclude_from_layer_adaptation": apps_patterns(["bias", "beta", "gamma"])}
    if name != "adamw":
        return options
    if decay.value:
        optimizer.warn(
            "weight_decay_rate",
            f"is not multiplied by the rate, as in the app: each update takes {100 * decay.value:g}% off every "
            "weight. For the usual AdamW, pass decay_with_rate=True.",
        )
    return {**options, "epsilon_after_correction": True, "decay_with_rate": False if decay.value else None}


def _rate(rate: Section, config: Section, batch: Section, request: Request) -> dict[str, Any]:
    rate.declare(_RATE).check_closed().check_complete().choice("schedule_name", ("up_down",))
    total, peak = passed_total(request) or _total(config, batch, request.num_examples), rate.take("max_learning_rate")
    warmup = rate.trace(int(rate["warmup_frac"] * total.value), "warmup_frac", total)
    line = {
        "schedule": rate.trace("polynomial", "schedule_name"),
        "initial": peak,
        "decay_steps": rate.trace(max(total.value - warmup.value, 1), total, warmup),
        "offset": -1,  # The app's line down runs one step ahead of its ramp.
        "minimum": _FLOOR,
    }
    ramp = {"steps": warmup, "target": peak, "minimum": _FLOOR}
    return {"learning_rate": line, "warmup": ramp if warmup.value else None, "total_steps": total}


def _samples(config: Section, examples: int | None) -> Traced:
    if "total_num_train_samples" in config:
        return config.take("total_num_train_samples")
    if "num_epochs" in config:
        if not examples:
            fix = f"Its length is in epochs: pass {argument('num_examples')} or {argument('total_steps')}."
            config.lacks(["the run's number of steps"], fix)
        return config.trace(config["num_epochs"] * examples, "num_epochs")
    if config["max_seq_length"] not in _PRETRAINING_SAMPLES:
        why = "The app knows the length of pretraining only for a max_seq_length of 128, 384 or 512"
        config.missing("total_num_train_samples", f"{why}: set it, or pass {argument('total_steps')}.")
    return config.trace(_PRETRAINING_SAMPLES[config["max_seq_length"]], "max_seq_length")


def _total(config: Section, batch: Section, examples: int | None) -> Traced:
    """The app cuts each epoch, and then the run, to whole calls of the device."""
    samples, sizes = _samples(config, examples), [batch.take(key) for key in _BATCH]
    size, per_update = sizes[0].value, sizes[1].value * sizes[2].value
    call, steps = config["global_batches_per_log"], samples.value // (size * per_update)
    if examples:
        per_epoch = examples // size // (call * per_update) * (call * per_update)
        steps = math.floor(per_epoch * (steps / (examples / (size * per_update)))) // per_update
    if steps < call:
        amount = f"{min(samples.value, examples or samples.value):,} examples"
        problem = f"{amount} are fewer than the {call * size * per_update:,} that one call of the device takes."
        batch.refuse("grad_acc_steps_per_replica", f"{problem} Lower it, or pass {argument('total_steps')}.")
    return config.trace(steps // call * call, samples, *sizes)
