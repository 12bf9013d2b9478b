"""`ipu_optim/__init__.pyi` shows editors every option. `make stubs` writes it from the registry."""

import ast

from typing_extensions import Annotated, Literal, get_args, get_origin

import ipu_optim
from ipu_optim import schema
from ipu_optim.spec import catalog, options
from tests.shared import ROOT

STUB = ROOT / "ipu_optim" / "__init__.pyi"
HEAD = '''# Written by `make stubs`.
from typing import Any, Callable, Literal, Mapping, Sequence

import tensorflow as tf
from typing_extensions import TypeAlias

{imports}

_Output: TypeAlias = {output}
_DType: TypeAlias = {dtype} | tf.DType
_Weights: TypeAlias = str | tf.Variable | Sequence[str | tf.Variable]

__version__: str
ipu: Any
"""Graphcore's `tensorflow.python.ipu` if it is installed, and otherwise the CPU fallback."""
'''


def spelled(annotation):
    """Return the type of what an option takes, as source."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation == schema.Patterns:
        return "str | Sequence[str]"
    if origin is Annotated:
        return spelled(arguments[0])
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    return " | ".join(map(spelled, arguments)) if origin else annotation.__name__.replace("NoneType", "None")


def stub():
    factories = ipu_optim.available()
    others = {name: getattr(ipu_optim, name) for name in ipu_optim.__all__ if name not in (*factories, "ipu")}
    imports = sorted(f"from {value.__module__} import {name} as {name}" for name, value in others.items())
    aliases = {"output": spelled(get_args(options.Output)[0]), "dtype": spelled(options.StateDType)}
    parts = [HEAD.format(imports="\n".join(imports), **aliases)]
    for name in factories:
        factory = ipu_optim.get(name)
        first, *rest = (
            f"    {o.name}: {o.accepts or spelled(o.type)} = {o.default!r},\n" for o in catalog.find(name).all_options
        )
        summary = factory.__doc__.partition("\n")[0]
        parts.append(f'def {name}(\n{first}    *,\n{"".join(rest)}) -> OptimizerFunction:\n    """{summary}"""\n')
    return "\n".join(parts)


def test_the_stub_is_current():
    assert ast.dump(ast.parse(STUB.read_text())) == ast.dump(ast.parse(stub())), "run `make stubs`"


def test_every_parameter_has_a_type():
    parameters = [node for node in ast.walk(ast.parse(STUB.read_text())) if isinstance(node, ast.arg)]
    assert len(parameters) > 300
    assert [p.arg for p in parameters if getattr(p.annotation, "id", "") == "Any" or not p.annotation] == []


if __name__ == "__main__":
    STUB.write_text(stub())
