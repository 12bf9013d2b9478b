"""What an optimizer function returns."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu.eager.backprop import GradientCaptureContext
from ipu_optim.cpu.ipu_outfeed_queue import IPUOutfeedQueue

_TYPES: dict[str, Any] = {
    "loss": tf.Tensor,
    "compute_gradients_args": tuple,
    "compute_gradients_kwargs": dict,
    "apply_gradients_args": tuple,
    "apply_gradients_kwargs": dict,
    "variables": (list, tuple),
    "tape": (tf.GradientTape, type(None)),
    "gradient_capture_context": (GradientCaptureContext, type(None)),
    "captured_gradient_outfeed": (IPUOutfeedQueue, type(None)),
}


class OptimizerFunctionOutput:
    """An optimizer and the loss that it minimizes, with any arguments for its methods.

    An `OptimizerV2` also needs `variables`, or a `tape` that has watched them. Gradients that the tape or
    `gradient_capture_context` captured go to `captured_gradient_outfeed`, and to an optimizer that
    `supports_captured_grads`.
    """

    def __init__(
        self,
        opt: Any,
        loss: tf.Tensor,
        compute_gradients_args: tuple[Any, ...] | None = None,
        compute_gradients_kwargs: dict[str, Any] | None = None,
        apply_gradients_args: tuple[Any, ...] | None = None,
        apply_gradients_kwargs: dict[str, Any] | None = None,
        variables: Any = None,
        tape: tf.GradientTape | None = None,
        gradient_capture_context: Any = None,
        captured_gradient_outfeed: Any = None,
    ) -> None:
        self.opt, self.loss = opt, loss
        self.compute_gradients_args = compute_gradients_args or ()
        self.compute_gradients_kwargs = compute_gradients_kwargs or {}
        self.apply_gradients_args = apply_gradients_args or ()
        self.apply_gradients_kwargs = apply_gradients_kwargs or {}
        self.variables, self.tape = variables or (), tape
        self.gradient_capture_context = gradient_capture_context
        self.captured_gradient_outfeed = captured_gradient_outfeed

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "opt" and not (isinstance(value, tf.compat.v1.train.Optimizer) or _compat.is_optimizer_v2(value)):
            raise TypeError(
                f"opt is a {type(value).__module__}.{type(value).__name__}. A pipeline takes a "
                "tf.compat.v1.train.Optimizer or a tensorflow.python.keras OptimizerV2, and no tf.keras optimizer."
            )
        if name == "opt" and isinstance(value, tf.compat.v1.train.SyncReplicasOptimizer):
            raise TypeError(
                "opt is a SyncReplicasOptimizer, whose queues cannot live in a pipeline's loop. Use it with no "
                "pipeline, or train on several processes with ipu_optim.connect()."
            )
        if not isinstance(value, _TYPES.get(name, object)):
            wanted = tf.nest.flatten(_TYPES[name])[0].__name__
            raise TypeError(f"{name} must be a {wanted}, not a {type(value).__name__}.")
        if name.startswith("compute_gradients") and value and _compat.is_optimizer_v2(self.opt):
            raise ValueError(f"An OptimizerV2 has no compute_gradients. Remove {name}.")
        if name in ("variables", "tape") and value:
            if not _compat.is_optimizer_v2(self.opt):
                raise ValueError(f"{name} is for an OptimizerV2. Use compute_gradients_kwargs={{'var_list': ...}}.")
            if getattr(self, "tape" if name == "variables" else "variables", None):
                raise ValueError("Both variables and tape are given. Keep one of them.")
        rival = {"tape": "gradient_capture_context", "gradient_capture_context": "tape"}.get(name)
        if rival and value and getattr(self, rival, None):
            raise ValueError("Both tape and gradient_capture_context are given. Pass one GradientCaptureTape.")
        if name == "captured_gradient_outfeed" and value and not capturing(self):
            raise ValueError(f"Nothing captures gradients for {name}. Pass a gradient_capture_context as well.")
        super().__setattr__(name, value)


def capturing(output: Any) -> GradientCaptureContext | None:
    """Return whatever collects the captured gradients of this output."""
    return output.tape if isinstance(output.tape, GradientCaptureContext) else output.gradient_capture_context
