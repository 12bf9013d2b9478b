"""The check that follows each pass finds each kind of fault, and names the pass."""

import copy

import pytest
import tensorflow as tf

from ipu_optim.cpu._engine.passes import merge_casts
from ipu_optim.cpu._engine.passes.library import Library
from tests import well_formed


@pytest.fixture(scope="module")
def library():
    def program(x):
        y = tf.negative(tf.cast(tf.cast(x, tf.float16), tf.float32), name="first")
        return tf.while_loop(lambda y: y < 9, lambda y: [y * 2], [tf.exp(y, name="second")], name="loop")

    return Library.traced(program, [tf.TensorSpec([], tf.float32)])


def rewire(node, *inputs):
    node.input[:] = inputs


FAULTS = {
    "needs operands": lambda main, nodes: rewire(nodes["second"], "gone:y:0"),
    "needs operands of": lambda main, nodes: rewire(nodes["second"], "Cast:y:0"),
    "spare operand": lambda main, nodes: nodes["second"].input.append("first:y:0"),
    "waits for no node": lambda main, nodes: nodes["second"].input.append("^gone"),
    "cycle": lambda main, nodes: nodes["first"].input.append("^second"),
    "has the attributes": lambda main, nodes: nodes["first"].attr.pop("T"),
    "one name": lambda main, nodes: main.node_def.append(nodes["first"]),
    "does not fit the function": lambda main, nodes: nodes["loop"].attr["cond"].CopyFrom(nodes["loop"].attr["body"]),
    "its result": lambda main, nodes: main.ret.clear(),
    "must run": lambda main, nodes: main.control_ret.update({"gone": "gone"}),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_fault_is_found(library, problem):
    well_formed.check(library)
    broken = Library(copy.deepcopy(library.functions), library.main)
    main = broken.functions[broken.main]
    FAULTS[problem](main, {node.name: node for node in main.node_def})
    with pytest.raises(well_formed.Malformed, match=problem):
        well_formed.check(broken)


def test_every_test_checks_the_passes(library, monkeypatch):
    monkeypatch.setattr(merge_casts, "_merge", lambda editor: editor.function.ret.clear())
    with pytest.raises(well_formed.Malformed, match=r"After merge_casts\.run"):
        merge_casts.run(library)
