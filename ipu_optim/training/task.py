"""What a user gives the trainer, and how a config names it."""

from __future__ import annotations

import importlib
import inspect
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from typing_extensions import get_type_hints

from ipu_optim import schema
from ipu_optim.errors import ConfigError

BUILT_IN = {"text": "ipu_optim.training.text:text"}
FOR_THE_OPTIMIZER = ("loss", "learning_rate", "global_step", "weight")

_LOGGED_BY_THE_TRAINER = (
    *("step", "kind", "time", "epoch", "examples_per_second"),
    *("loss_scale", "gradient_norm", "applied_steps", "skipped_steps", "consecutive_skipped_steps"),
)
_SET_BY_THE_TRAINER = (
    *("computational_stages", "optimizer_function", "repeat_count", "inputs", "infeed_queue", "outfeed_queue"),
    *("gradient_accumulation_count", "gradient_accumulation_dtype", "reduction_method"),
    *("outfeed_loss", "outfeed_mask", "accumulate_outfeed", "accumulate_outfeed_dtype"),
    "batch_serialization_iterations",
)


@dataclass(frozen=True, eq=False)
class Task:
    """A model as pipeline stages, and its data.

    Attributes:
        stages: The first takes a micro-batch, each later one the results of the one before, and the last
            returns `outputs`. A stage with a parameter `training` is told whether it trains. One with a
            parameter `seed` gets two int32 that are new for each micro-batch, and the same after a resume.
            Random ops that are given no seed, such as `tf.nn.dropout`, follow those too.
        train: One epoch of single examples: a `tf.data.Dataset`, or a tuple or dict of arrays.
        batch_size: Examples per micro-batch.
        validation: Examples to validate on, in the same form. Each counts once, whatever their number.
        outputs: Names for what the last stage returns. `loss`, `weight`, `learning_rate` and `global_step`
            go to the optimizer. Any other is averaged and reported.
        num_examples: The size of `train`. If a dataset does not know it, this saves a pass to count it.
        shuffle_buffer: How many examples are shuffled at a time; 0 keeps their order. By default all of an
            array, and 10,000 of a dataset.
        pipeline_options: Further arguments of `pipeline()`, such as `device_mapping`.
        configure: Is given the `IPUConfig`, to change it before it takes effect.
    """

    stages: Sequence[Callable[..., Any]]
    train: Any
    batch_size: int
    validation: Any = None
    outputs: Sequence[str] = ("loss",)
    num_examples: int | None = None
    shuffle_buffer: int | None = None
    pipeline_options: Mapping[str, Any] = field(default_factory=dict)
    configure: Callable[[Any], None] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.stages, (list, tuple)) or len(self.stages) < 2 or not all(map(callable, self.stages)):
            schema.refuse("Task.stages", self.stages, "a pipeline needs a list of at least two functions.")
        for key, kind in ("batch_size", schema.Count), ("shuffle_buffer", schema.Steps), ("num_examples", int):
            if key == "batch_size" or getattr(self, key) is not None:
                object.__setattr__(self, key, schema.convert(f"Task.{key}", getattr(self, key), kind))
        if self.num_examples is not None and self.num_examples <= 0:
            schema.refuse("Task.num_examples", self.num_examples, "a dataset needs at least one example.")
        names = self.outputs
        named = isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names)
        if not named or "loss" not in names or len(set(names)) < len(names):
            schema.refuse("Task.outputs", names, "give each output a name of its own, and call one of them 'loss'.")
        for name in set(names).intersection(_LOGGED_BY_THE_TRAINER):
            schema.refuse("Task.outputs", names, f"the logs have a {name!r} of their own. Choose another name.")
        for key in set(self.pipeline_options).intersection(_SET_BY_THE_TRAINER):
            schema.refuse(f"Task.pipeline_options.{key}", self.pipeline_options[key], "the trainer sets it. Remove it.")

    @property
    def scores(self) -> list[str]:
        """The outputs that are reported."""
        return [name for name in self.outputs if name == "loss" or name not in FOR_THE_OPTIMIZER]


def anchor(name: Any, folders: Sequence[Path]) -> Any:
    """Put in front of `module:function` the first of these folders that has the module, if one does."""
    if isinstance(name, str) and name not in BUILT_IN:
        where, module, function = _parts(name)
        top = module.split(".")[0]
        for folder in folders:
            if (folder / where / f"{top}.py").is_file() or (folder / where / top).is_dir():
                return f"{(folder / where).resolve() / module}:{function}"
    return name


def build(section: Mapping[str, Any]) -> Task:
    """Call the function that a config's `task` section names, with the section's other keys."""
    given = dict(section)
    function = find(given.pop("name"))
    options = options_of(function)
    if options is not None:
        given = schema.parse(options, given, f"the task {getattr(function, '__name__', function)}", "task.")
    task = function(**given)
    if not isinstance(task, Task):
        problem = f"it returned a {type(task).__name__}. Return an ipu_optim.training.Task."
        schema.refuse("task.name", section["name"], problem)
    return task


def find(name: Any) -> Callable[..., Task]:
    if callable(name):
        return name
    where, module_name, attribute = _parts(BUILT_IN.get(str(name), name))
    if where.is_absolute() and str(where) not in sys.path:
        sys.path.insert(0, str(where))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise ConfigError(f"task.name: {module_name} imports {error.name}. Install that first.") from error
        problem = f"there is no module {module_name!r} beside the config, in the current folder, or installed."
        schema.refuse("task.name", name, problem)
    origin = getattr(module, "__file__", None)
    if (where / f"{module_name}.py").is_file() and not (origin and (where / f"{module_name}.py").samefile(origin)):
        schema.refuse("task.name", name, f"{module!r} is loaded under that name already. Rename the file.")
    if not callable(getattr(module, attribute, None)):
        schema.refuse("task.name", name, f"{module_name} has no function {attribute!r}.")
    return getattr(module, attribute)


def options_of(function: Callable[..., Any]) -> list[schema.Option] | None:
    """Return a task's parameters as options, or None if it takes any keyword."""
    parameters = inspect.signature(function).parameters.values()
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    try:
        hints = get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # Annotations that this Python cannot evaluate go unchecked.
        hints = {}
    return [schema.Option(p.name, hints.get(p.name, Any), p.default) for p in parameters if p.kind != p.VAR_POSITIONAL]


def _parts(name: Any) -> tuple[Path, str, str]:
    """Split `folder/module.py:function`, where the folder and `.py` may be left out."""
    path, _, function = str(name).rpartition(":")
    module = Path(path).stem if path.endswith(".py") else Path(path).name
    if not function.isidentifier() or not all(module.split(".")):
        schema.refuse("task.name", name, f"write module:function, or choose one of {', '.join(BUILT_IN)}.")
    return Path(path).parent, module, function
