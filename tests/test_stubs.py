"""`ipu_optim/__init__.pyi` shows editors every option. `make stubs` writes it from the registry."""

import ast
import inspect

import ipu_optim
from tests.shared import ROOT

STUB = ROOT / "ipu_optim" / "__init__.pyi"
HEAD = '''# Written by `make stubs`.
from typing import Any

{imports}

__version__: str
ipu: Any
"""Graphcore's `tensorflow.python.ipu` if it is installed, and otherwise the CPU fallback."""
'''


def stub():
    factories = ipu_optim.available()
    others = {name: getattr(ipu_optim, name) for name in ipu_optim.__all__ if name not in (*factories, "ipu")}
    imports = sorted(f"from {value.__module__} import {name} as {name}" for name, value in others.items())
    parts = [HEAD.format(imports="\n".join(imports))]
    for name in factories:
        factory = ipu_optim.get(name)
        first, *rest = (f"    {p.name}: Any = {p.default!r},\n" for p in inspect.signature(factory).parameters.values())
        summary = factory.__doc__.partition("\n")[0]
        parts.append(f'def {name}(\n{first}    *,\n{"".join(rest)}) -> OptimizerFunction:\n    """{summary}"""\n')
    return "\n".join(parts)


def test_the_stub_is_current():
    assert ast.dump(ast.parse(STUB.read_text())) == ast.dump(ast.parse(stub())), "run `make stubs`"


if __name__ == "__main__":
    STUB.write_text(stub())
