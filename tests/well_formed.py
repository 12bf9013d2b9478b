"""Checks a library of function definitions against TensorFlow's registry of ops.

TensorFlow finds such faults only when a function first runs, if at all, and cannot say which pass made them.
"""

import collections
import contextlib
import functools
import inspect
from unittest import mock

from tensorflow.python.framework import op_def_registry

from ipu_optim.cpu._engine import passes
from ipu_optim.cpu._engine.passes.library import Library

_BOOL = 10


class Malformed(AssertionError):
    pass


@contextlib.contextmanager
def checking_passes():
    """Check what each pass adds. A pass is a function, in a module that `passes` imports, that returns a `Library`."""
    with contextlib.ExitStack() as stack:
        for _, module in inspect.getmembers(passes, inspect.ismodule):
            for name, function in inspect.getmembers(module, inspect.isfunction):
                signature = function.__annotations__
                is_pass = signature.get("library") == "Library" and signature["return"].startswith("Library")
                if is_pass and function.__module__ == module.__name__ and name != "rewrite" and name[0] != "_":
                    stack.enter_context(mock.patch.object(module, name, _checked(function)))
        yield


def _checked(run):
    @functools.wraps(run)
    def checked(library, *args, **kwargs):
        result = run(library, *args, **kwargs)
        if result is not None:
            check(result, after=f"{run.__module__.rpartition('.')[2]}.{run.__name__}", known=library.functions)
        return result

    return checked


def check(library: Library, after="", known=()):
    for name, function in library.functions.items():
        for problem in () if name in known else _problems(name, function, library.functions):
            raise Malformed(f"After {after}, in {name}: {problem}")


@functools.lru_cache(maxsize=None)
def _registered(name):
    return _described(op_def_registry.get(name))


def _described(op):
    """Return an op's operands, its results, its attributes' defaults, and the attributes that have none."""
    if op is None:
        return None
    inputs, outputs = (
        [(a.name, a.type, a.type_attr, a.number_attr, a.type_list_attr) for a in arguments]
        for arguments in (op.input_arg, op.output_arg)
    )
    required = {attr.name for attr in op.attr if not attr.HasField("default_value")}
    return inputs, outputs, {attr.name: attr.default_value for attr in op.attr}, required


def _types(attributes, defaults, _, fixed, type_key, number_key, list_key):
    if list_key:
        return list(attributes.get(list_key, defaults[list_key]).list.type)
    dtype = fixed or attributes.get(type_key, defaults[type_key]).type
    return [dtype] * (attributes.get(number_key, defaults[number_key]).i if number_key else 1)


def _problems(name, function, functions):
    signature, nodes = function.signature, {node.name: node for node in function.node_def}
    values = {argument.name: argument.type for argument in signature.input_arg}
    if signature.name != name:
        yield f"it calls itself {signature.name}"
    if len({*nodes, *values}) != len(function.node_def) + len(signature.input_arg):
        yield "two nodes or arguments have one name"
    operands, untyped = {}, set()
    for key, node in nodes.items():
        op = _described(functions[node.op].signature) if node.op in functions else _registered(node.op)
        if op is None:  # A function from elsewhere that is called by its name.
            untyped.add(key)
            continue
        (inputs, outputs, defaults, required), attributes = op, node.attr
        present = {each for each in attributes if each[0] != "_"}
        if not required <= present <= defaults.keys():
            yield f"{key} ({node.op}) has the attributes {sorted(present)}"
        operands[key] = [dtype for each in inputs for dtype in _types(attributes, defaults, *each)]
        results = [(each[0], _types(attributes, defaults, *each)) for each in outputs]
        values.update((f"{key}:{port}:{i}", dtype) for port, dtypes in results for i, dtype in enumerate(dtypes))
        for callee, takes, gives in _calls(node, operands[key], results):
            found = functions[callee].signature if callee in functions else None
            if not found or [[a.type for a in each] for each in (found.input_arg, found.output_arg)] != [takes, gives]:
                yield f"{key} ({node.op}) does not fit the function {callee}"

    def fits(reference, dtype):
        return values.get(reference) == dtype or reference.partition(":")[0] in untyped

    sources = {}
    for key, node in nodes.items():
        references, dtypes = list(node.input), operands.get(key)
        sources[key] = {each.lstrip("^").partition(":")[0] for each in references} & nodes.keys()
        if dtypes is None:
            continue
        if len(references) < len(dtypes) or not all(map(fits, references, dtypes)):
            yield f"{key} ({node.op}) needs operands of the types {dtypes}, and has {references}"
        if not all(each[0] == "^" and (each[1:] in nodes or each[1:] in values) for each in references[len(dtypes) :]):
            yield f"{key} ({node.op}) has a spare operand or waits for no node: {references}"
    for result in signature.output_arg:
        if not fits(function.ret.get(result.name, ""), result.type):
            yield f"its result {result.name} is missing or has another type"
    if set(signature.control_output) != set(function.control_ret) or set(function.control_ret.values()) - set(nodes):
        yield "a node that must run is missing"
    if _has_cycle(sources):
        yield "its nodes form a cycle"


def _calls(node, operands, results):
    """Yield each function that a node runs, with the types that it must take and give."""
    op = node.op.replace("Stateless", "").replace("Stateful", "")
    gives = results[0][1] if results else []
    if op == "PartitionedCall":
        yield node.attr["f"].func.name, operands, gives
    elif op == "XlaLaunch":
        yield node.attr["function"].func.name, operands, gives
    elif op == "While":
        yield node.attr["body"].func.name, operands, operands
        yield node.attr["cond"].func.name, operands, [_BOOL]
    elif op == "If":
        yield from ((node.attr[key].func.name, operands[1:], gives) for key in ("then_branch", "else_branch"))
    elif op == "Case":
        yield from ((branch.name, operands[1:], gives) for branch in node.attr["branches"].list.func)


def _has_cycle(sources):
    users = collections.Counter(source for each in sources.values() for source in each)
    removed = [name for name in sources if not users[name]]
    for name in removed:
        for source in sources[name]:
            users[source] -= 1
            if not users[source]:
                removed.append(source)
    return len(removed) < len(sources)
