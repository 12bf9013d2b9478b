"""The options that a model's setters take, checked as Graphcore's Keras checks them."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod as Method
from ipu_optim.errors import suggest


class ReplicatedMetricReductionMethod(enum.Enum):
    """What the logs of a replicated model hold: the last replica's values, or a list, sum or mean of all."""

    NONE, LIST, SUM, MEAN = 1, 2, 3, 4

    @classmethod
    def parse(cls, value: object) -> ReplicatedMetricReductionMethod:
        """Accept a member, or its name in any letter case."""
        found = cls.__members__.get(value.upper()) if isinstance(value, str) else value
        if not isinstance(found, cls):
            raise ValueError(f"The metrics' reduction is {value!r}: choose one of {', '.join(cls.__members__)}.")
        return found


_OWN = "Keras sets it itself. Remove it"
_COUNT = "Give gradient_accumulation_steps_per_replica instead"
_REDUCTION = "Give gradient_accumulation_reduction_method instead"
_REDUCTIONS = dict.fromkeys(("reduction_method", "experimental_normalize_gradients"), _REDUCTION)
_RESERVED: dict[str, dict[str, str]] = {
    "pipeline": {
        "gradient_accumulation_count": _COUNT,
        **dict.fromkeys(("computational_stages", "repeat_count", "inputs", "optimizer_function"), _OWN),
        **dict.fromkeys(("infeed_queue", "outfeed_queue", "outfeed_loss", "outfeed_mask"), _OWN),
        "batch_serialization_iterations": "Keras does not support it. Remove it",
        **_REDUCTIONS,
    },
    "GradientAccumulationOptimizerV2": {"opt": _OWN, "num_mini_batches": _COUNT, **_REDUCTIONS},
    "IPUInfeedQueue": dict.fromkeys(("dataset", "infeed_spec", "element_spec"), _OWN),
    "IPUOutfeedQueue": dict.fromkeys(("outfeed_mode", "device_ordinal"), _OWN),
}
_UNSAVED = ("pipelining_kwargs", "gradient_accumulation_optimizer_kwargs", "use_v2_gradient_accumulation_optimizer")


@dataclass(frozen=True)
class Settings:
    """The fields have the names that they have in the config of a model that Graphcore's Keras saves."""

    gradient_accumulation_steps_per_replica: int | None = None
    gradient_accumulation_reduction_method: Method = Method.SUM
    gradient_accumulation_optimizer_kwargs: Mapping[str, Any] = field(default_factory=dict)
    use_v2_gradient_accumulation_optimizer: bool = False
    pipelining_gradient_accumulation_steps_per_replica: int | None = None
    pipelining_device_mapping: list[int] | None = None
    pipelining_accumulate_outfeed: bool | None = None
    pipelining_kwargs: Mapping[str, Any] = field(default_factory=dict)
    replicated_metric_reduction_method: ReplicatedMetricReductionMethod = ReplicatedMetricReductionMethod.NONE
    asynchronous_callbacks: bool = False
    infeed_kwargs: Mapping[str, Any] = field(default_factory=dict)
    outfeed_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def changed(self, **values: Any) -> Settings:
        """None keeps the old value."""
        return dataclasses.replace(self, **{name: value for name, value in values.items() if value is not None})

    def to_config(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in SAVED}
        return {name: value.value if isinstance(value, enum.Enum) else value for name, value in values.items()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Settings:
        values = {name: config[name] for name in SAVED if name in config}
        for name, value in values.items():
            default = getattr(cls, name, None)
            values[name] = type(default)(value) if isinstance(default, enum.Enum) else value
        return cls(**values)


SAVED = tuple(each.name for each in dataclasses.fields(Settings) if each.name not in _UNSAVED)


def checked_count(count: Any) -> int | None:
    if count is not None and (not isinstance(count, int) or count < 1):
        raise ValueError(f"gradient_accumulation_steps_per_replica is {count!r}: give a positive int.")
    return count


def checked_mapping(mapping: Any) -> list[int] | None:
    if mapping is not None and not (isinstance(mapping, list) and all(isinstance(ipu, int) for ipu in mapping)):
        raise ValueError(f"device_mapping is {mapping!r}: give a list of ints, the IPU of each stage.")
    return mapping and list(mapping)


def checked_keywords(keywords: dict[str, Any], receiver: Callable[..., Any]) -> dict[str, Any]:
    """Refuse those that Keras keeps for itself. Like Graphcore's Keras, leave unknown ones until they are used."""
    reserved = _RESERVED[receiver.__name__]
    for name in keywords.keys() & reserved:
        raise ValueError(f"{name} cannot be passed on to {receiver.__name__}. {reserved[name]}.")
    return keywords


def known_keywords(keywords: Mapping[str, Any], receiver: Callable[..., Any], setter: str) -> Mapping[str, Any]:
    known = inspect.signature(receiver).parameters.keys() - _RESERVED[receiver.__name__]
    for name in keywords.keys() - known:
        raise TypeError(f"{setter} was given {name}, which {receiver.__name__} does not take.{suggest(name, known)}")
    return keywords
