"""RETURNN's settings, as a mapping or JSON. Its own configs are Python, which is never run."""

from __future__ import annotations

from typing import Any, Collection, Mapping

from typing_extensions import Literal

from ipu_optim.config.dialects._evidence import Fit, by_common_keys, has_any
from ipu_optim.config.dialects._shared import clipping_by_value_first
from ipu_optim.config.dialects.returnn import epochs, pytorch
from ipu_optim.config.document import lookup, normalize_key
from ipu_optim.config.section import Declaration, Request, Section, Traced, argument
from ipu_optim.schema import Count, Fraction, NonNegative, Positive, Steps, number_in

_CLIPPING = ("gradient_clip", "gradient_clip_norm", "gradient_clip_global_norm")
_FLAGS = ("adam", "nadam", "adadelta", "adagrad", "rmsprop")
"""In the order in which RETURNN tries them."""
_UNSUPPORTED = (
    *("gradient_noise", "gradient_clip_avg_norm", "grad_norm_to_clip_to_zero", "maximize_grad_norm"),
    *("global_norm_tag", "gradient_clip_global_norm_tag", "decouple_constraints", "extra_updates"),
    "dynamic_learning_rate",
)
SETTINGS: Declaration = {
    "backend": (str, "tensorflow"),
    **dict.fromkeys(("torch_amp", "grad_scaler", "num_allowed_consec_invalid_gradient_steps"), (Any, None)),
    "learning_rate": (NonNegative, 1.0),
    "num_epochs": (Count, None),
    "optimizer": (str, None),
    "optimizer_epsilon": (Positive, 1e-16),
    "momentum": (Fraction, 0),
    "accum_grad_multiple_step": (Steps, 0),
    "gradient_nan_inf_filter": (bool, False),
    "horovod_scale_lr": (bool, False),
    "use_horovod": (bool, False),
    "horovod_avg_grad": (bool, False),
    "horovod_reduce_type": (Literal["grad", "param"], "grad"),
    "decouple_constraints_factor": (Any, None),
    **dict.fromkeys(_FLAGS, (bool, False)),
    **dict.fromkeys(_CLIPPING, (NonNegative, 0)),
    **dict.fromkeys(_UNSUPPORTED, (Any, None)),
    **epochs.SETTINGS,
}
_BETAS: Declaration = {"beta1": (Fraction, 0.9), "beta2": (Fraction, 0.999)}
_CLASSES: dict[str, tuple[str, Declaration]] = {
    "adam": ("adam", _BETAS),
    "nadam": ("nadam", _BETAS),
    "adagrad": ("adagrad", {"initial_accumulator_value": (NonNegative, 0.1)}),
    "rmsprop": ("rmsprop", {"decay": (Fraction, 0.9), "centered": (bool, False)}),
    "momentum": ("sgdm", {"use_nesterov": (bool, False)}),
    "sgd": ("sgd", {}),
    "gradientdescent": ("sgd", {}),
}
_BACKENDS = ("tensorflow", "tensorflow_net_dict", "torch", "jax", "theano")
_OWN_KEYS = ("learning_rate_control", "accum_grad_multiple_step")
_MODEL_AND_DATA = (
    *("extern_data", "num_outputs", "max_seqs", "batching", "chunking", "use_tensorflow", "log_verbosity"),
    *("learning_rate_file", "get_model", "train_step", "torch_amp"),
)


def recognises(data: Mapping[Any, Any]) -> Fit:
    if any(normalize_key(key).startswith("newbob_") for key in data) or has_any(data, "learning_rate_control"):
        return Fit.SURE
    block, layers = lookup(data, "optimizer"), lookup(data, "network")
    if isinstance(lookup(layers, "output"), dict):
        return Fit.SURE
    flat = not any(isinstance(lookup(data, key), dict) for key in _FLAGS)
    has_class = lookup(block, "class") and not has_any(block, "lr", "params", "args", "kwargs")
    is_older = flat and block is None and has_any(data, *_FLAGS, *_CLIPPING, *_OWN_KEYS, "learning_rates")
    if not (has_class or is_older or has_any(data, "optimizer_epsilon") or layers == {} or callable(layers)):
        return Fit.NO
    if has_any(data, *_OWN_KEYS, *_MODEL_AND_DATA) or (
        has_class and normalize_key(lookup(data, "backend")) in _BACKENDS
    ):
        return Fit.SURE
    others = ("network", "batch_size", "task", "train", "dev", "model", "device", "log")
    return by_common_keys(data, SETTINGS, others, names_optimizer=block is not None or has_any(data, *_FLAGS))


def translate(config: Section, request: Request) -> dict[str, Any]:
    config.declare(SETTINGS).check_open()
    options, multiplier = _algorithm(config, request)
    trainer = {
        "epochs": config["num_epochs"],
        "newbob": None if request.has_rate else epochs.newbob(config, multiplier.value),
    }
    options.update(clipping_by_value_first(config, _CLIPPING, request, "RETURNN"))
    if not request.has_rate:
        if not config.mentions("learning_rate"):
            config.warn("learning_rate", "is not set, so it is RETURNN's default of 1.")
        options["learning_rate"] = config.trace(config["learning_rate"] * multiplier.value, "learning_rate", multiplier)
    if config["accum_grad_multiple_step"] > 1:
        options.update(gradient_accumulation_count=config.take("accum_grad_multiple_step"), reduction="sum")
    if config["use_horovod"]:
        options["scale_learning_rate"] = _rate_scaling(config, request.optimizer or options["optimizer"].value)
    _refuse_unsupported(config, request)
    return {**options, "trainer": {key: value for key, value in trainer.items() if value} or None}


def _rate_scaling(config: Section, optimizer: str | None) -> Traced | None:
    """Unless told otherwise RETURNN sums its workers' gradients, which for SGD is a rate that grows with them."""
    scaled = config.trace("linear", "horovod_scale_lr") if config["horovod_scale_lr"] else None
    if config["horovod_reduce_type"] == "param":
        problem = "cannot be honoured: workers here average their gradients, and not their weights."
        config.cannot_honour("horovod_reduce_type", problem)
    elif not config["horovod_avg_grad"]:
        if optimizer in ("sgd", "sgdm") and not scaled and not any(config[key] for key in _CLIPPING):
            return config.trace("linear", "use_horovod")
        cause = "RETURNN sums its workers' gradients, and they are averaged here"
        config.cannot_honour("use_horovod", f"cannot be honoured: {cause}. Set horovod_avg_grad to accept that.")
    return scaled


def _refuse_unsupported(config: Section, request: Request) -> None:
    on_torch = normalize_key(config["backend"]) == "torch"
    # A rate from the caller replaces the dynamic one, and with PyTorch the decay is always the optimizer's.
    moot = {"dynamic_learning_rate": request.has_rate, "decouple_constraints": on_torch}
    for key in _UNSUPPORTED:
        if config[key] and not moot.get(key):
            config.cannot_honour(key, "cannot be honoured: it has no counterpart here.")
    if config["gradient_nan_inf_filter"] and "skip_nonfinite" not in request.options:
        fix = "To skip such an update instead, pass skip_nonfinite=True (--set skip_nonfinite=true)."
        config.cannot_honour(
            "gradient_nan_inf_filter", f"cannot be honoured: nothing here zeroes single elements. {fix}"
        )
    key, accumulates = "gradient_clip_global_norm", config["accum_grad_multiple_step"] > 1
    if config[key] and accumulates and not on_torch and "clip_norm" not in request.options:
        cause = "RETURNN on TensorFlow scales the accumulated gradient by the norm of its last batch alone"
        config.cannot_honour(key, f"cannot be honoured: {cause}. To clip by the whole norm, pass clip_norm.")


def _algorithm(config: Section, request: Request) -> tuple[dict[str, Any], Traced]:
    """Return the optimizer with its options, and the factor on its rate."""
    has_block = isinstance(config.raw("optimizer"), dict)
    block = config.section("optimizer") if has_block else config.blank()
    backend = config.choice("backend", _BACKENDS) if "backend" in config else "tensorflow"
    if backend in ("jax", "theano"):
        config.cannot_honour("backend", "cannot be honoured: only TensorFlow's and PyTorch's optimizers are read.")
    on_torch = backend == "torch"
    is_named = has_block or "optimizer" in config
    classes = pytorch.CLASSES if on_torch else _CLASSES
    name = _class(config, block, request, classes) if is_named else _flagged(config, request, classes)
    options = (pytorch.algorithm if on_torch else _on_tensorflow)(config, block, name)
    block.declare({"learning_rate_multiplier": (NonNegative, 1.0)})
    written = normalize_key(block.raw("class"))
    block.check_closed(is_replaced=bool(request.optimizer) and written != name.value)
    return options, block.take("learning_rate_multiplier")


def _on_tensorflow(config: Section, block: Section, name: Traced) -> dict[str, Any]:
    ours, declared = _CLASSES.get(name.value, (None, {}))
    block.declare({**declared, "class": (str, None), "use_locking": (Any, None), "name": (Any, None)})
    options: dict[str, Any] = {"optimizer": config.trace(ours, name)}
    options.update({key.replace("use_", ""): block.take(key) for key in declared})
    shared = {
        "epsilon": ("optimizer_epsilon", ("adam", "nadam", "rmsprop")),
        "momentum": ("momentum", ("sgdm", "rmsprop")),
    }
    for key, (outer, users) in shared.items():
        if ours in users:
            block.declare({key: SETTINGS[outer]})
            options[key] = block.take(key) if key in block else config.take(outer)
        elif key == "momentum" and config[key]:
            config.warn(key, f"is not used by {name.value}.")
    if ours == "rmsprop" and "optimizer" not in config and _is_decay(config.raw("rmsprop")):
        options["decay"] = config.trace(config.convert("rmsprop", config.raw("rmsprop"), Fraction), "rmsprop")
    return options


def _class(config: Section, block: Section, request: Request, classes: Collection[str]) -> Traced:
    holder, key = (block.declare({"class": (str, None)}), "class") if "class" in block else (config, "optimizer")
    if holder is config and isinstance(config.raw("optimizer"), dict):
        block.missing("class", "Name the optimizer there, as in adam.")
    written = normalize_key(holder[key])
    spellings = {spelling: name for name in classes for spelling in (name, f"{name}optimizer", f"torch.optim.{name}")}
    name = holder.optimizer(key, [each for each in spellings if each in classes or each == written], request)
    return holder.trace(name and spellings[name], key)


def _flagged(config: Section, request: Request, classes: Collection[str]) -> Traced:
    """Find the optimizer of an older config, which turns it on with a flag."""
    chosen = [key for key in _FLAGS if (key == "rmsprop" and _is_decay(config.raw(key))) or config[key]]
    if len(chosen) > 1:
        config.warn(chosen[1], f"is not used, as in RETURNN: {chosen[0]} is set too.")
    if chosen[:1] == ["adadelta"] and not request.optimizer:
        config.refuse("adadelta", f"there is no such optimizer here. Replace it by passing {argument('optimizer')}.")
    name = chosen[0] if chosen else "momentum" if config["momentum"] and "momentum" in classes else "sgd"
    return config.trace(request.optimizer if request.optimizer in classes else name, name)


def _is_decay(value: Any) -> bool:
    """Whether `rmsprop` is a number, which both turns it on and gives its decay."""
    return isinstance(number_in(value) if isinstance(value, str) else value, float)
