"""The call stack, which is the only place where some of TensorFlow's and the SDK's wrappers show."""

from __future__ import annotations

import re
import sys
from types import FrameType
from typing import Any, Iterator


class Callers:
    """The frames that were running when this was made. Do not keep it: frames hold everything that they refer to."""

    def __init__(self) -> None:
        self._frames: list[tuple[str, FrameType]] = []
        frame = sys._getframe().f_back
        while frame is not None:
            self._frames.append((frame.f_globals.get("__name__") or "", frame))
            frame = frame.f_back
        del self._frames[0]  # The caller's frame will hold this object, which would make a cycle.

    def scale_the_loss(self) -> bool:
        """Whether one of TensorFlow's or Keras's loss-scaling wrappers is among them.

        The mixed-precision graph rewrite and `model.compile` put one around an optimizer without telling it.
        """
        return any(self._in(r"(tensorflow|keras|tf_keras)\..*\.loss_scale_optimizer"))

    def synchronous_replicas(self) -> int | None:
        """Return how many gradients a `SyncReplicasOptimizer` averages, if one is among them."""
        for frame in self._in(r"tensorflow\..*\.sync_replicas_optimizer"):
            return int(frame.f_locals["self"]._replicas_to_aggregate)
        return None

    def sdk_accumulation(self, sdk: str) -> dict[str, Any]:
        """Return the variables of the SDK's `pipeline`, or an accumulating wrapper's settings by those names."""
        for frame in self._in(rf"{re.escape(sdk)}\b.*"):
            wrapper = getattr(frame.f_locals.get("self"), "__dict__", {})
            if frame.f_code.co_name == "pipeline":
                return dict(frame.f_locals)
            if "_reduction_method" in wrapper:
                settings = {name.lstrip("_"): value for name, value in wrapper.items()}
                return {**settings, "gradient_accumulation_count": settings.get("num_mini_batches")}
        return {}

    def arguments_of(self, function: str) -> list[Any]:
        """Return the positional arguments of the innermost call whose name matches, whatever their names are."""
        for frame in (frame for _, frame in self._frames if re.fullmatch(function, frame.f_code.co_name)):
            return [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]]
        return []

    def _in(self, module: str) -> Iterator[FrameType]:
        pattern = re.compile(module)
        return (frame for name, frame in self._frames if pattern.fullmatch(name))
