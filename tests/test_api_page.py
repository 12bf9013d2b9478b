"""`make stubs` makes the API reference from the docstrings. Its examples run with those of the other pages."""

import inspect
import re
import textwrap

import docstring_parser

import ipu_optim
import ipu_optim.keras
import ipu_optim.training
from tests.shared import ROOT

PAGE = ROOT / "docs/reference/api.md"
HEAD = """<!-- Written by `make stubs`, from the docstrings. -->
# API reference

Every public name of the Python API. `ipu-optim --help` lists the commands. `ipu_optim.ipu` is Graphcore's
`tensorflow.python.ipu` if that is installed, and otherwise [the CPU fallback](../fallback/running.md).
The examples start from:

```python
import tensorflow as tf

import ipu_optim.training
```"""
FACTORIES = """## Factories

Each returns an [`OptimizerFunction`](#ipu_optimoptimizerfunction). It takes the options listed here, and
[those of every factory](options.md#options). In the formulas, `w` is a weight and `g` its true gradient."""


def call(function, leave_out=()):
    """Return a signature without its annotations, which differ between versions of Python."""
    hidden = {"self", *leave_out} - {"learning_rate"}
    shown = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name not in hidden
    ]
    rest = [inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)] if leave_out else []
    return str(inspect.Signature([*shown, *rest]))


def text_of(value, leave_out=()):
    prose, _, example = inspect.getdoc(value).partition("\nExample:\n")
    parsed = docstring_parser.parse(prose, docstring_parser.Style.GOOGLE)
    items = [(each.arg_name, each.description) for each in parsed.params if each.arg_name not in leave_out]
    errors = [(each.type_name, each.description) for each in parsed.raises]
    return [
        re.split(r"\n(?:Args|Attributes|Raises):\n", prose)[0].strip(),
        "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, text in items),
        "\n".join(f"- Raises `{name}`: {' '.join(text.split())}" for name, text in errors),
        example and f"```python\n{textwrap.dedent(example)}\n```",
    ]


def entry(name, value, leave_out=()):
    is_error = inspect.isclass(value) and issubclass(value, BaseException)
    is_built_by_users = not is_error and value not in (ipu_optim.OptimizerFunction, ipu_optim.keras.Optimizer)
    signature = f"`{name.rpartition('.')[2]}{call(value, leave_out)}`" if is_built_by_users else ""
    parts = [f"### {name}", signature, *text_of(value, leave_out)]
    for key, member in vars(value).items() if inspect.isclass(value) else ():
        if not key.startswith("_") and isinstance(member, (property, type(entry))) and member.__doc__:
            parts += [f"#### `{key}{'' if isinstance(member, property) else call(member)}`", *text_of(member)]
    return parts


def page():
    factories = {name: ipu_optim.get(name) for name in ipu_optim.__all__ if name in ipu_optim.available()}
    common = set(inspect.signature(ipu_optim.sgd).parameters)
    parts = [HEAD, FACTORIES]
    for name, factory in factories.items():
        parts += entry(f"ipu_optim.{name}", factory, common)
    for module in (ipu_optim, ipu_optim.training, ipu_optim.keras):
        parts += [f"## {module.__name__}", "" if module is ipu_optim else inspect.getdoc(module).partition("\n")[0]]
        for name in sorted(set(module.__all__) - {"ipu", *factories}, key=str.lower):
            parts += entry(f"{module.__name__}.{name}", getattr(module, name))
    return "\n\n".join(filter(None, parts)) + "\n"


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `make stubs`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
