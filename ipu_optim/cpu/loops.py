"""Loops that read an infeed."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import tensorflow as tf

from ipu_optim.cpu._engine import arguments, program, system


def repeat(
    n: Any, body: Callable[..., Any], inputs: Any = None, infeed_queue: Any = None, use_while_v1: bool = True
) -> Any:
    """Run `body` `n` times. See `while_loop`."""
    return _loop(lambda *_: True, body, inputs, infeed_queue, n, tf.get_static_value(n))


def while_loop(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    inputs: Any = None,
    infeed_queue: Any = None,
    maximum_iterations: Any = None,
    use_while_v1: bool = True,
) -> Any:
    """Run `body` while `condition` holds.

    `body` takes the loop's values and then an infeed's element, and returns the next values and then any ops.
    The result is the last values, or an op if there are none.
    """
    return _loop(condition, body, inputs, infeed_queue, maximum_iterations, None)


def _loop(
    condition: Callable[..., Any],
    body: Callable[..., Any],
    inputs: Any,
    infeed_queue: Any,
    maximum_iterations: Any,
    known_count: int | None,
) -> Any:
    def iteration(index: tf.Tensor, values: list[Any]) -> list[Any]:
        setattr(tf.compat.v1.get_default_graph(), system.LOOP_COUNT, known_count)
        element, keywords = arguments.spread(infeed_queue._dequeue()) if infeed_queue else ([], {})
        _check_call(body, [*values, *element], keywords)
        outputs = arguments.as_list(body(*values, *element, **keywords))
        ops = [output for output in outputs if isinstance(output, tf.Operation)]
        results = [_loop_value(output) for output in outputs if not isinstance(output, tf.Operation)]
        if any(isinstance(output, tf.Operation) for output in outputs[: len(results)]):
            raise ValueError("A loop's body returns its tensors first and its ops last. Change the order.")
        given, returned = ([x.dtype.name for x in xs] for xs in (values, results))
        if given != returned:
            raise TypeError(f"A loop's body must return the types that it takes, {given}, but returns {returned}.")
        with tf.control_dependencies(ops):
            return [index + 1, results]

    def proceed(index: tf.Tensor, values: list[Any]) -> tf.Tensor:
        return tf.convert_to_tensor(condition(*values))

    def traced() -> Any:
        values = [] if inputs is None else [_loop_value(value) for value in arguments.as_list(inputs)]
        most = None if maximum_iterations is None else tf.cast(maximum_iterations, tf.int32)
        done, values = tf.while_loop(proceed, iteration, [0, values], parallel_iterations=1, maximum_iterations=most)
        return tf.group(done) if not values else values[0] if len(values) == 1 else values

    return program.run(traced, on_any_device=True)


def _loop_value(value: Any) -> Any:
    if value is None:
        raise ValueError("A loop's body returned None. Return its tensors and ops, or an empty list.")
    return value if isinstance(value, tf.TensorArray) else tf.convert_to_tensor(value)


def _check_call(body: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(body).bind(*args, **kwargs)
    except TypeError as error:
        count = len(args) + len(kwargs)
        raise TypeError(f"A loop's body takes the inputs and the infeed's element, {count} in all: {error}.") from None
