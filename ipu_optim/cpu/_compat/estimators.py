"""TensorFlow's estimator classes, where it still has them. Importing this loads them, and with them Keras."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.errors import BackendError

v1 = tf.compat.v1

HAS_ESTIMATORS = hasattr(v1, "estimator")


def require() -> None:
    if not HAS_ESTIMATORS:
        raise BackendError(
            f"Graphcore's estimators build on tf.estimator, which TensorFlow removed in 2.16, and this is "
            f"{tf.__version__}. Install 'tensorflow<2.16', or call pipelining_ops.pipeline() yourself."
        )


class _Removed:
    def __init__(self, **_: Any) -> None:
        require()


RunConfig: Any = v1.estimator.RunConfig if HAS_ESTIMATORS else _Removed
_Estimator: Any = v1.estimator.Estimator if HAS_ESTIMATORS else _Removed


class Estimator(_Estimator):
    """An estimator that subclasses may override, and that leaves it to their hooks to count steps and to stop."""

    def _assert_members_are_not_overridden(self) -> None:
        pass

    def _convert_train_steps_to_hooks(self, steps: int | None, max_steps: int | None) -> list[Any]:
        return []

    def _convert_eval_steps_to_hooks(self, steps: int | None) -> list[Any]:
        return []

    def _create_global_step(self, graph: tf.Graph) -> tf.Variable:
        """With version 1 behaviour the stock one is no resource variable, so a function could not read it."""
        with v1.variable_scope(v1.get_variable_scope(), use_resource=True, auxiliary_name_scope=False):
            return v1.train.create_global_step(graph)
