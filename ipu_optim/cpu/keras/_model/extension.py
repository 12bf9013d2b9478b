"""What a model that was made in the scope of an `IPUStrategy` knows beyond stock Keras."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ipu_optim._compat.keras import keras
from ipu_optim.cpu._compat.keras_graphs import Functional
from ipu_optim.cpu.keras._model.settings import Settings

_KEY = "_ipu_optim_extension"


@dataclass(eq=False)
class Extension:
    settings: Settings = field(default_factory=Settings)
    has_options: bool = False
    """Whether a setter or a stage was used. Until then, the model is saved as a stock one."""
    assignments: list[Any] = field(default_factory=list)
    saved_stages: list[Any] = field(default_factory=list)
    """Assignments from a config, until the model has the layers that they are for."""
    input_specs: Any = None
    graph: Any = None
    """Of a subclassed model: the functional model that its `call` amounts to, for those inputs."""
    was_called: bool = False
    has_chosen_stages: bool = False
    """Whether assignments were set, reset or loaded. `PipelineStage` scopes in `call` then have no say."""
    programs: dict[str, Any] = field(default_factory=dict)
    accumulator: tuple[Any, Any] = (None, None)
    """The arguments of any Keras optimizer that accumulates for `fit`, and that one. It must outlast a trace."""
    metric_resets: int = 0

    def change(self, **settings: Any) -> None:
        self.settings, self.has_options = self.settings.changed(**settings), True
        self.programs.clear()

    def assign(self, assignments: list[Any]) -> None:
        self.assignments, self.saved_stages, self.has_chosen_stages = assignments, [], True
        self.change()


def attach(model: Any) -> Extension:
    """Not with `setattr`, through which Keras would wrap and track the contents."""
    return vars(model).setdefault(_KEY, Extension())


def extension_of(model: Any) -> Any:
    """Return a model's `Extension`, or None."""
    return vars(model).get(_KEY)


def is_subclassed(model: Any) -> bool:
    return not isinstance(model, (Functional, keras.Sequential))


def overrides(model: Any, method: str, base: Any = None) -> bool:
    """Whether a model has a method other than that of `base`, by default `keras.Model`."""
    stock = getattr(base or keras.Model, method, None)
    return stock is not None and getattr(getattr(model, method), "__func__", None) is not stock


def overrides_call(model: Any) -> bool:
    """Whether a functional or Sequential model has a `call` of its own."""
    base = keras.Sequential if isinstance(model, keras.Sequential) else Functional
    return not is_subclassed(model) and overrides(model, "call", base)
