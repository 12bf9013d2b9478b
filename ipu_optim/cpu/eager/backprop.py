"""Collecting the gradients that pass through `capture_upstream_gradients`."""

from __future__ import annotations

import weakref
from typing import Any, Sequence

import tensorflow as tf

_collecting: weakref.WeakKeyDictionary[GradientCaptureContext, dict[str, list[tf.Tensor]]] = weakref.WeakKeyDictionary()
"""The contexts that were entered and not yet read, the innermost last."""


class GradientCaptureContext:
    """Collects from its entry until `captured_gradients` is read, so the backward pass may follow the block."""

    _captured: dict[str, list[tf.Tensor]] | None = None

    def __enter__(self) -> GradientCaptureContext:
        _collecting.pop(self, None)
        _collecting[self] = {}
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    @property
    def captured_gradients(self) -> dict[str, list[tf.Tensor]] | None:
        """Each tag's gradients, one for each tensor that was captured under it."""
        return self._stop()

    def _stop(self) -> dict[str, list[tf.Tensor]] | None:
        self._captured = _collecting.pop(self, self._captured)
        return self._captured


class GradientCaptureTape(tf.GradientTape, GradientCaptureContext):
    """A tape that also collects the captured gradients of its backward pass."""

    def __enter__(self) -> GradientCaptureTape:
        GradientCaptureContext.__enter__(self)
        tf.GradientTape.__enter__(self)
        return self

    def gradient(self, *args: Any, **kwargs: Any) -> Any:
        gradients = super().gradient(*args, **kwargs)
        self._stop()
        return gradients


def num_gradient_collection_tapes() -> int:
    return len(_collecting)


def _collect(tag: str, gradients: Sequence[tf.Tensor]) -> None:
    if not _collecting:
        raise RuntimeError(
            "capture_upstream_gradients may only be used within the context of a GradientCaptureTape or "
            "GradientCaptureContext. Enter one of them, from ipu.eager.backprop, before the forward pass."
        )
    *_, captured = _collecting.values()
    if tag in captured:
        raise ValueError(f"Two gradients are captured with the tag {tag!r}. Give each call its own.")
    captured[tag] = list(gradients)
