"""From a translated config to an optimizer function, with errors in the user's own terms."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

from ipu_optim import optimizers, passwords, registry, schema  # noqa: F401  (importing the optimizers registers them)
from ipu_optim.config.detection import check_native
from ipu_optim.config.dialects import DIALECTS
from ipu_optim.config.document import KeyPath, Place, lookup, normalize_key
from ipu_optim.config.reading import Source
from ipu_optim.config.refusals import Refusal, raise_if_any
from ipu_optim.config.section import Origin, argument, readable
from ipu_optim.config.translation import Translation, translate, unread
from ipu_optim.errors import ConfigError
from ipu_optim.factory import OptimizerFunction
from ipu_optim.spec import catalog
from ipu_optim.spec.moving_average import MovingAverage
from ipu_optim.spec.options import Options
from ipu_optim.spec.schedules.parsing import needs_total_steps

_AMBIGUOUS = ("batch_size", "num_examples", "total_steps", "groups")
"""Native options that apps also have, for purposes of their own."""
_ALL_DEFAULTS = {"loss_scale": "dynamic", "moving_average": MovingAverage().decay}


class Loaded(NamedTuple):
    function: OptimizerFunction
    source: str
    dialect: str
    sections: dict[str, Any]
    origins: dict[KeyPath, tuple[Origin, ...]]
    warnings: list[str]
    refusals: list[Refusal]
    """Empty, unless the config is only described."""
    trainer_only: list[Refusal]
    """Refusals that hold only where the function is used without the training commands."""

    def to_config(self, *, with_secrets: bool = False) -> dict[str, Any]:
        """Return the whole config in the native form."""
        sections = self.sections if with_secrets else passwords.hidden(self.sections)
        return {**_tidy(self.function.to_config()), **sections}


def load(source: Source, settings: Iterable[str] = (), **arguments: Any) -> Loaded:
    """Build the function of a config, and return its warnings with it. The arguments are `translate`'s."""
    return build(translate(source, settings, **arguments))


def build(translation: Translation) -> Loaded:
    raise_if_any(refusals_of(translation))
    return describe(translation)


def refusals_of(translation: Translation) -> list[Refusal]:
    """Return one refusal for each key that cannot be honoured."""
    first_of_each: dict[str, Refusal] = {}
    for refusal in (*translation.refusals, *_unread_options(translation)):
        first_of_each.setdefault(refusal.key, refusal)
    return list(first_of_each.values())


def describe(translation: Translation) -> Loaded:
    """Build the function of a config, or the nearest one if the config is refused."""
    warnings, refusals = list(translation.warnings), refusals_of(translation)
    _check_native(translation)
    try:
        function = _function(translation, warnings)
    except ConfigError as error:
        raise_if_any([refusal for refusal in refusals if refusal.is_misspelt])
        raise _located(error, translation) from error.__cause__
    config = translation.source, translation.dialect, translation.sections, translation.origins
    return Loaded(function, *config, readable(warnings), refusals, _trainer_only(translation))


def _check_native(translation: Translation) -> None:
    if not translation.unrecognised:
        return
    name, factories = str(translation.options.get("optimizer")).strip().lower(), registry.available()
    if name in factories:
        catalog.find(name)  # It may be another package's, whose options count too.
    known = {normalize_key(option.name) for algorithm in catalog.loaded() for option in algorithm.all_options}
    still_set = {key: value for key, value in translation.unrecognised.items() if key in translation.options}
    check_native(still_set, {"optimizer", *known}, factories, translation.source)


def _tidy(value: Any, key: str = "") -> Any:
    """Spell values as a person would: step counts as whole numbers, and no empty mappings."""
    if key == "loss_scale" and value == {"mode": "auto"}:
        return "auto"
    if isinstance(value, dict):
        return {inner: _tidy(item, inner) for inner, item in value.items()} or _ALL_DEFAULTS.get(key, {})
    if key == "groups" and isinstance(value, list):
        return [_tidy(group) for group in value]
    counts = key.endswith(("steps", "offset", "cooldown_start", "loss_scale"))
    return int(value) if counts and isinstance(value, float) and value.is_integer() else value


def _origins_of(origins: dict[KeyPath, tuple[Origin, ...]], key: str) -> tuple[Origin, ...]:
    """Return the user's keys behind a dotted native key: its own, or else those of the option that holds it."""
    path = tuple(map(normalize_key, key.split(".")))
    while path and path not in origins:
        path = path[:-1]
    return origins.get(path, ())


def _function(translation: Translation, warnings: list[str]) -> OptimizerFunction:
    options = {**translation.options, **_trainers_length(translation)}
    name = options.pop("optimizer", None)
    if name is None:
        raise ConfigError(_no_optimizer(translation), key="optimizer")
    if not isinstance(name, str):
        schema.refuse("optimizer", name, "give a name, such as adam, and put its options beside it.")
    name = name.strip()
    accepted = {normalize_key(o.name): o.name for o in (*schema.options_of(Options), *registry.own_options(name))}
    for key in _left_behind(translation, accepted):
        del options[key]
        for origin in translation.origins[key,][:1]:
            if origin.value:
                problem = f"is not used: {name} has no option {key!r}."
                warnings.append(origin.place.says(f"{origin.key}: {schema.brief(origin.value)} {problem}"))
    return registry.get(name)(**{accepted.get(key, key): value for key, value in options.items()})


def _trainers_length(translation: Translation) -> dict[str, int]:
    """Give schedules and warm-ups that go by the run's length the one that `ipu-optim train` would."""
    steps = lookup(translation.sections, "trainer", "train_steps")
    if steps is None or translation.options.get("total_steps") is not None:
        return {}
    needed = needs_total_steps(translation.options)
    return {"total_steps": schema.convert("trainer.train_steps", steps, schema.Count)} if needed else {}


def _no_optimizer(translation: Translation) -> str:
    choose = f"optimizer is missing: choose one of {', '.join(registry.available())}."
    if "learning_rate" in translation.options:
        return choose
    others = ", ".join(name for name in DIALECTS if name != "native")
    return f"{choose} If the config is in another dialect ({others}), name it with {argument('dialect')}."


def _left_behind(translation: Translation, accepted: Iterable[str]) -> list[str]:
    """Return the options of the config's optimizer that the one which replaces it does not have."""
    if "optimizer" not in translation.overridden:
        return []
    foreign = [key for key in translation.options if key not in (*accepted, *translation.overridden)]
    if translation.dialect != "native":
        return foreign
    old = str(translation.replaced_optimizer).lower()
    own = [normalize_key(o.name) for o in registry.own_options(old)] if old in registry.available() else []
    return [key for key in foreign if key in own]  # The rest are mistakes, and get their error.


def _unread_options(translation: Translation) -> list[Refusal]:
    """Refuse a native option in another program's file: that program would drop it, which its author cannot want."""
    names = {"optimizer", *(o.name for o in schema.options_of(Options))} - {*_AMBIGUOUS, *translation.overridden}
    problem = unread(translation.dialect)
    return [Refusal(*origin, problem) for origin in translation.unread if normalize_key(origin.key) in names]


def _trainer_only(translation: Translation) -> list[Refusal]:
    rule, path = lookup(translation.sections, "trainer", "newbob"), ("trainer", "newbob")
    if not rule or "learning_rate" in translation.overridden or "learning_rate" not in translation.options:
        return []
    if translation.dialect == "native":
        origins = [Origin("trainer.newbob", rule, Place(translation.source))]
    else:
        origins = [each for key in ("mode", "preset_rates") for each in translation.origins.get((*path, key), ())]
        origins = origins or [*translation.origins.get(path, ())]
    problem = (
        "changes the rate between epochs, which `ipu-optim train` does and an optimizer function cannot. In a loop of "
        "your own, pass the variable of an ipu_optim.training.Newbob as learning_rate=."
    )
    return [Refusal(*origin, problem) for origin in origins]


def _located(error: ConfigError, translation: Translation) -> ConfigError:
    """Give an error about a native option the place, and the key, that the user wrote."""
    key = error.key or ""
    inside = [found for path, found in translation.origins.items() if path[:1] == (key,) and found]
    origins = _origins_of(translation.origins, key) or (inside[0] if inside else ())
    if not origins:
        return Place(translation.source).blamed(error)
    origin = origins[0]
    if (
        error.problem
        and translation.dialect != "native"
        and not normalize_key(key).startswith(normalize_key(origin.key))
    ):
        theirs, ours = f"{origin.key}: {schema.brief(origin.value)}", f"{key}: {schema.brief(error.value)}"
        message = f"{theirs} is not valid as {ours}: {error.problem}"
        error = ConfigError(message, key=origin.key, value=origin.value, problem=error.problem)
    return origin.place.blamed(error)
