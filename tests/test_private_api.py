"""TensorFlow's and Keras's private names are used only in `_compat`, and an upgrade that drops one fails here."""

import ast
import importlib
import inspect
import pkgutil
import re
import sys

import pytest
import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph

import ipu_optim
from ipu_optim import _compat
from ipu_optim._compat.keras import IS_KERAS_3, inside, keras
from tests.shared import ROOT

v1 = tf.compat.v1
PACKAGE = ROOT / "ipu_optim"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
PYTHONS = {"_replace", "_asdict", "_fields", "_exit", "_getframe"}


def in_graph(make):
    with tf.Graph().as_default():
        return make()


def layer():
    return keras.layers.Dense(1)


def mirrored():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        return tf.Variable(0.0)


def autocast():
    half = keras.layers.Dense(1, dtype="mixed_float16")
    half.build((1, 1))
    return half.kernel


def tracked():
    parent = _compat.Trackable()
    _compat.track(parent, "child", _compat.Trackable())
    return parent


def model():
    made = keras.Model(x := keras.Input([1]), layer()(x))
    made.compile(loss="mse")
    return made


KERAS_3 = {
    "_assert_compile_called _assert_input_compatibility _call_has_training_arg _compute_loss _initial_epoch _losses "
    "_flatten_metrics_in_order _inputs_struct _outputs_struct _loss_tracker _standardize_inputs _symbolic_build": model,
    "_functional": keras.Sequential,
    "_initial_seed": lambda: keras.random.SeedGenerator(1),
    "_value _trainable _constraint": lambda: keras.Variable(0.0),
    "_clip_gradients _apply_weight_decay _learning_rate _get_variable_index _check_variables_are_known": lambda: (
        keras.optimizers.SGD()
    ),
}
LATER_KERAS_2 = {"_validate_target_and_loss": model}
KERAS_2 = {
    "_assert_compile_was_called _conform_to_reference_input _flatten_to_reference_inputs _eager_losses "
    "_nested_inputs _nested_outputs _steps_per_execution": model,
    "_graph_initialized": keras.Sequential,
    "_make_class_weight_map_fn": lambda: inside("engine.data_adapter"),
    **(LATER_KERAS_2 if hasattr(keras.Model, "compute_loss") else {}),
    "_trainable _trainable_weights": layer,
    "_decayed_lr _initial_decay _aggregate_gradients _transform_gradients _transform_unaggregated_gradients "
    "_resource_apply_dense": lambda: getattr(keras.optimizers, "legacy", keras.optimizers).SGD(),
    "_variable": autocast,
    "_param_dtype": keras.layers.BatchNormalization,
    "_hyper _transform_loss _create_all_weights _prepare": lambda: getattr(
        keras.optimizers, "legacy", keras.optimizers
    ).SGD(),
}
ESTIMATORS = {
    "_assert_members_are_not_overridden _convert_train_steps_to_hooks _convert_eval_steps_to_hooks "
    "_create_global_step": lambda: v1.estimator.Estimator
}
OWNERS = {
    "_get_function _names_in_use _variable_creator_stack _distribution_strategy_stack": tf.Graph,
    "_attr_scope _attr_scope_map _create_op_internal _unsafe_unfinalize": tf.Graph,
    "_watched_variables": lambda: tf.function(lambda: None).get_concrete_function().graph,
    "_set_attr _set_device _update_input": lambda: in_graph(tf.no_op),
    "_call_flat": lambda: tf.function(lambda: None).get_concrete_function(),
    "_autograph": lambda: tf.function(lambda: None),
    "_TRANSPILER": lambda: autograph,
    "_cache": lambda: autograph._TRANSPILER._cache,
    "_handle_name": lambda: tf.Variable(0.0),
    "_primary": mirrored,
    "_reduce_to": lambda: tf.distribute.OneDeviceStrategy("CPU:0").extended,
    "_variant_tensor _options_attr": lambda: tf.data.Dataset.range(1),
    "_iterator_resource": lambda: iter(tf.data.Dataset.range(1).with_options(tf.data.Options())),
    "_serialize _to_components _from_components _component_specs": lambda: tf.OptionalSpec(tf.TensorSpec([])),
    "_type_spec": lambda: tf.ragged.constant([[1]]),
    "_slots _non_slot_dict _create_non_slot_variable _get_or_make_slot_with_initializer _create_slots _prepare "
    "_resource_apply_dense _resource_apply_sparse_duplicate_indices _finish _create_or_restore_slot_variable": (
        lambda: v1.train.AdamOptimizer()
    ),
    "_replicas_to_aggregate": lambda: v1.train.SyncReplicasOptimizer(v1.train.AdamOptimizer(), 1),
    "_track_trackable _checkpoint_dependencies _lookup_dependency _deferred_dependencies "
    "_handle_deferred_dependencies _maybe_initialize_trackable _update_uid": tracked,
    **({"_trackable_children": tracked, "_add_function_recursive": tf.Graph} if tf.__version__ != "2.6.3" else {}),
    "_UnreadVariable": lambda: importlib.import_module("tensorflow.python.ops.resource_variable_ops"),
    "_VARSTORE_KEY": lambda: importlib.import_module("tensorflow.python.ops.variable_scope"),
    "_summary_state": lambda: importlib.import_module("tensorflow.python.ops.summary_ops_v2"),
    "_clear_losses _flatten_layers _inbound_nodes _nodes_by_depth _should_eval": model,
    **(KERAS_3 if IS_KERAS_3 else KERAS_2),
    **(ESTIMATORS if hasattr(v1, "estimator") else {}),
}
"""Private names, and something that must have them. What they do is covered by the tests of each feature."""


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def foreign_names(trees):
    """Return the private attributes that these modules use, and that no class or module of the package defines."""
    defined = PYTHONS | {path.parts[i].partition(".")[0] for path in TREES for i in range(len(path.parts))}
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store) and (is_own or isinstance(node, ast.Name)):
            defined.add(node.attr if is_own else node.id)
        elif isinstance(node, ast.keyword):
            defined.add(node.arg)
    used = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return {name for name in used - defined if is_private(name) and not name.startswith("_ipu_optim")}


INSIDE = [tree for path, tree in TREES.items() if "_compat" in path.parts]
OUTSIDE = {path: tree for path, tree in TREES.items() if "_compat" not in path.parts}


@pytest.mark.parametrize("names", OWNERS, ids=lambda names: names.split()[0])
def test_a_private_name_is_still_there(names):
    owner = OWNERS[names]()
    assert [name for name in names.split() if not hasattr(owner, name)] == []


def test_every_private_name_is_listed_above():
    listed = {
        name
        for names in (*OWNERS, *KERAS_2, *LATER_KERAS_2, *KERAS_3, "_trackable_children _add_function_recursive")
        for name in names.split()
    }
    assert len(foreign_names(INSIDE)) > 10
    assert foreign_names(INSIDE) - listed == set()


def test_the_modules_that_are_looked_for_among_the_callers_still_exist():
    scaling = [keras.mixed_precision.LossScaleOptimizer, v1.mixed_precision.MixedPrecisionLossScaleOptimizer]
    modules = [cls.__module__ for cls in (*scaling, v1.train.SyncReplicasOptimizer)]
    assert [module.rpartition(".")[2] for module in modules] == [
        *["loss_scale_optimizer"] * 2,
        "sync_replicas_optimizer",
    ]


def test_the_class_that_owns_keras_variables_is_watched():
    owner = keras.Variable(0.0) if IS_KERAS_3 else layer()
    ipu_optim.sgd(1)
    assert type(owner).__del__.__module__ == "ipu_optim._compat.owners"


def test_nothing_else_uses_a_private_name_or_module():
    assert foreign_names(OUTSIDE.values()) == set()
    for path, tree in OUTSIDE.items():
        modules = [getattr(node, "module", None) or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        modules += [each.name for node in ast.walk(tree) if isinstance(node, ast.Import) for each in node.names]
        assert not [name for name in modules if re.match(r"(tensorflow|keras|tf_keras)\.", name)], path


def test_nothing_else_overrides_a_private_method():
    importlib.import_module("ipu_optim.keras")
    for module in pkgutil.walk_packages(ipu_optim.cpu.__path__, "ipu_optim.cpu."):
        importlib.import_module(module.name)
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("ipu_optim.") and "_compat" not in name]
    classes = {c for m in modules for c in vars(m).values() if inspect.isclass(c) and c.__module__ == m.__name__}
    assert ipu_optim.UpdateRule in classes
    for cls in classes:
        theirs = [base for base in cls.__mro__ if re.match(r"tensorflow|keras|tf_keras", base.__module__)]
        methods = [name for name, member in vars(cls).items() if is_private(name) and callable(member)]
        assert not [name for name in methods if any(name in vars(base) for base in theirs)], cls
