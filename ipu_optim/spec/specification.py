"""`Spec`: everything that an optimizer function is, without its state."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Mapping

from ipu_optim import schema
from ipu_optim.spec import catalog, changing, groups
from ipu_optim.spec.algorithm import Algorithm
from ipu_optim.spec.changing import Changing
from ipu_optim.spec.groups import Group
from ipu_optim.spec.options import Options


@dataclass(frozen=True, eq=False, repr=False)
class Spec:
    """Compares and hashes by content: data by value, and variables and functions by identity."""

    algorithm: Algorithm
    own_values: Mapping[str, Any]
    """Those of the algorithm's own options."""
    options: Options

    @classmethod
    def parse(cls, algorithm: Algorithm, given: Mapping[str, Any]) -> Spec:
        values = schema.parse(algorithm.all_options, given, algorithm.name)
        own = {option.name: values.pop(option.name) for option in algorithm.own_options}
        options = Options.resolve({**values, "groups": ()})
        resolved = MappingProxyType(changing.resolved(own, options.length))
        values["learning_rate"] = options.learning_rate  # Or each group would parse the schedule again.
        return cls(algorithm, resolved, replace(options, groups=groups.parse(algorithm, own, values)))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Spec:
        """Undo `to_config`."""
        given = dict(config)
        return cls.parse(catalog.find(given.pop("optimizer")), given)

    def of(self, group: Group | None) -> Spec:
        """Return what applies to a group's weights. None stands for the rest."""
        return Spec(group.algorithm, group.own_values, group.options) if group else self

    @property
    def algorithms(self) -> list[Algorithm]:
        """The factory's, and then the others that groups have."""
        others = {group.algorithm for group in self.options.groups} - {self.algorithm}
        return [self.algorithm, *sorted(others, key=lambda algorithm: algorithm.name)]

    @property
    def option_names(self) -> set[str]:
        return {option.name for option in self.algorithm.all_options}

    @property
    def label(self) -> str:
        """Names the algorithms, as checkpoints do."""
        return "+".join(algorithm.name for algorithm in self.algorithms)

    @property
    def changing(self) -> dict[str, Changing]:
        """The options of a weight's update, other than the rate, that change over the run."""
        decay = {"weight_decay": self.options.weight_decay, "l2_regularization": self.options.l2_regularization}
        return changing.among({**decay, **self.own_values})

    @property
    def reads_more_than_the_rate(self) -> bool:
        """Whether anything in an update besides the factory's rate may depend on the step."""
        return bool(self.options.groups or changing.among({**vars(self.options), **self.own_values}))

    @property
    def patterns(self) -> dict[str, tuple[str, ...]]:
        """The options that are set to regular expressions on weights' names, other than `var_list`."""
        values = {**vars(self.options), **self.own_values}
        return {
            o.name: values[o.name]
            for o in self.algorithm.all_options
            if schema.takes_patterns(o.type) and values[o.name]
        }

    def to_config(self) -> dict[str, Any]:
        own = schema.changed(self.algorithm.own_options, self.own_values)
        return {"optimizer": self.algorithm.name, **own, **self.options.to_config()}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        return bool(schema.key_of(self.to_config()) == schema.key_of(other.to_config()))

    def __hash__(self) -> int:
        return hash(schema.key_of(self.to_config()))

    def __repr__(self) -> str:
        config = self.to_config()
        return f"{config.pop('optimizer')}({', '.join(f'{key}={value!r}' for key, value in config.items())})"
