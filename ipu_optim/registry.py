"""Names to factories."""

from __future__ import annotations

import functools
import inspect
import re
import textwrap
from typing import Any, Callable, Sequence

from ipu_optim import schema
from ipu_optim.factory import OptimizerFunction
from ipu_optim.spec import catalog
from ipu_optim.spec.algorithm import Algorithm, Builder
from ipu_optim.spec.specification import Spec

Factory = Callable[..., OptimizerFunction]


def register(name: str) -> Callable[[Builder], Factory]:
    """Turn a function that builds an optimizer into a factory with every common option.

    The function takes the learning rate, a float32 tensor, and then its own options, which are checked
    against their annotations. It returns a `tf.compat.v1.train.Optimizer` or an `UpdateRule`. If it has a
    `weight_decay` parameter, it is given that common option and decays the weights itself.

    Example:
        @ipu_optim.register("ftrl")
        def ftrl(learning_rate, l1: float = 0.0):
            return tf.compat.v1.train.FtrlOptimizer(learning_rate, l1_regularization_strength=l1)

        assert ftrl(0.1, l1=0.01, loss_scale=512).to_config()["optimizer"] == "ftrl"
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise TypeError(f'register takes a name of letters, digits and "_.-", as in @register("ftrl"); got {name!r}.')
    return lambda builder: _factory_of(catalog.add(name, builder))


def get(name: str) -> Factory:
    """Return the factory of this name, in any letter case.

    Example:
        assert ipu_optim.get("Adam") is ipu_optim.adam
    """
    return _factory_of(catalog.find(name))


def available() -> list[str]:
    """Return the names of all factories, including those of other packages."""
    return catalog.names()


def own_options(name: str) -> tuple[schema.Option, ...]:
    """Return the options that a factory has besides the common ones."""
    return catalog.find(name).own_options


@functools.lru_cache(maxsize=None)
def _factory_of(algorithm: Algorithm) -> Factory:
    def factory(learning_rate: Any = None, **given: Any) -> OptimizerFunction:
        return OptimizerFunction(Spec.parse(algorithm, {"learning_rate": learning_rate, **given}))

    functools.update_wrapper(factory, algorithm.builder, ("__module__", "__name__", "__qualname__"), ())
    factory.__doc__ = _docstring(algorithm.builder, algorithm.all_options)
    vars(factory).update(__signature__=_signature(algorithm.all_options), _algorithm=algorithm)
    return factory


def _signature(options: Sequence[schema.Option]) -> inspect.Signature:
    kinds = [inspect.Parameter.POSITIONAL_OR_KEYWORD] + [inspect.Parameter.KEYWORD_ONLY] * len(options)
    parameters = [inspect.Parameter(o.name, kind, default=o.default) for o, kind in zip(options, kinds)]
    return inspect.Signature(parameters, return_annotation=OptimizerFunction)


def _docstring(builder: Builder, options: Sequence[schema.Option]) -> str:
    summary = (inspect.getdoc(builder) or "").split("\nArgs:")[0].strip()
    lines = [
        textwrap.fill(f"{o.name}: {o.doc}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for o in options
    ]
    return "\n".join([summary, "", "Args:", *lines]).strip()
