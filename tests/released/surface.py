"""Describes the public names, parameters and flags. `python -m tests.released.surface` prints them for a release."""

import enum
import importlib
import inspect
import json
import pkgutil

import ipu_optim
import ipu_optim.cpu
import ipu_optim.keras
import ipu_optim.training
from ipu_optim.cli import main


def parameters(function):
    """Return each parameter's name, kind and default, in order."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("ipu_optim")


def described(path, thing):
    """Yield a function or a class, and the members that this package gives the class."""
    members = {}
    for cls in reversed(thing.__mro__) if inspect.isclass(thing) else ():
        members.update(vars(cls) if is_ours(cls) else {})
    if isinstance(thing, enum.EnumMeta):
        members = dict.fromkeys(thing.__members__)
    yield path, parameters(thing) if inspect.isfunction(thing) else None
    for name, member in members.items():
        if name in ("__init__", "__call__") or not name.startswith("_"):
            yield f"{path}.{name}", parameters(member) if inspect.isfunction(member) else None


def fallback_modules():
    names = [module.name for module in pkgutil.walk_packages(ipu_optim.cpu.__path__, "ipu_optim.cpu.")]
    return [importlib.import_module(name) for name in ["ipu_optim.cpu", *names] if "._" not in name]


def surface():
    found = {}
    for module in ipu_optim, ipu_optim.training:
        for name in module.__all__:
            found.update(described(f"{module.__name__}.{name}", getattr(module, name)))
    shared_by_all_keras = ["optimizer_function", "scale_loss", "apply_gradients", "iterations", "learning_rate"]
    found.update({f"keras.Optimizer.{n}": None for n in shared_by_all_keras if hasattr(ipu_optim.keras.Optimizer, n)})
    found.update(described("Workers", type(ipu_optim.connect())))
    del found["Workers.__init__"], found["ipu_optim.OptimizerFunction.__init__"]  # Only the package calls these.
    results = importlib.import_module("ipu_optim.training.loop").Result
    for record in results, importlib.import_module("ipu_optim.training.tuning").Best:  # Pickles name their modules.
        found.update(described(record.__name__, record))
    for module in fallback_modules():
        for name, thing in vars(module).items():
            path = getattr(thing, "__name__" if inspect.ismodule(thing) else "__module__", "")
            borrowed = name == "OptimizerFunctionOutput" or (path.startswith("ipu_optim.cpu") and "._" not in path)
            own_module = path == module.__name__ or module.__name__.endswith(("cpu", "optimizers", "utils"))
            if not name.startswith("_") and borrowed and (own_module or name == "OptimizerFunctionOutput"):
                found.update(described(f"{module.__name__}.{name}", thing))
    for name, command in main.commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        found[f"ipu-optim {name}"] = [
            [p.name, "POSITIONAL_ONLY", None if p.required else "optional"] for p in arguments
        ]
        flags = [(flag, p) for p in command.params if p not in arguments for flag in p.opts]
        found[f"ipu-optim {name}"] += [
            [flag, "KEYWORD_ONLY", None if p.required else "flag" if p.is_flag else "value"] for flag, p in flags
        ]
    return found


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(surface().items())) + "\n}")
