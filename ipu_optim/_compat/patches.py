"""Every change that this package makes to a class or a module that it does not own.

Importing the package makes none, and neither does making a factory in eager mode on stock TensorFlow. Each leaves
alone the calls that are not its business. A test holds this list against the source.
"""

from __future__ import annotations

from typing import NamedTuple


class Patch(NamedTuple):
    what: str
    why: str
    when: str


_INSTALL = "by ipu_optim.install(), on the fallback"

PATCHES = {
    "_compat/owners.py": Patch(
        what="__new__ and __del__ of Keras 2's Layer and Keras 3's Variable",
        why="Only they know that a weight is frozen, and one that was made inside a stage may be gone by the update.",
        when="before stages can be traced: by pipeline_kwargs, by a program of the fallback, by a factory in graph "
        "mode or beside the SDK, or else by the first update",
    ),
    "adapters/keras/fitting.py": Patch(
        what="compile, fit and train_on_batch of keras.Model, and save_weights in Keras 2",
        why="Keras tells an optimizer nothing of its model, of epochs or of validation.",
        when="by the first keras_optimizer(), or by importing ipu_optim.keras",
    ),
    "_compat/random_ops.py": Patch(
        what="the builders of TensorFlow's random ops and the SDK's dropout, and Keras 3's SeedGenerator.next",
        why="A resumed run must draw the numbers that an unbroken one would.",
        when="when the trainer first traces a stage",
    ),
    "auditing/capture.py": Patch(
        what="minimize of TensorFlow's Optimizer, and keras.Model.fit",
        why="An audit must stop a program that has no pipeline before it trains.",
        when="by the first audit",
    ),
    "benchmarking/capture.py": Patch(
        what="Session.run, the call of a traced tf.function and keras.Model.fit, and in the IPU API pipeline, compile, "
        "IPUStrategy.run, configure_ipu_system and the infeed's constructor",
        why="A benchmark must find the call that trains, and how many examples that takes.",
        when="in the process of a benchmark's variant",
    ),
    "sparing.py": Patch(
        what="the functions of TensorFlow and Keras that save models or checkpoints or open summary files, those under "
        "tf.io.gfile, h5py's File and Python's open, and an audit hook",
        why="A program that is planned, audited or timed must leave the user's files alone.",
        when="by the first plan, audit or benchmark. open only while that runs the program",
    ),
    "_compat/closures.py": Patch(
        what="FuncGraph.capture, and the builder of Cast",
        why="An audit runs an optimizer again in float32, though its closures hold tensors of the program's graph.",
        when="only while an audit traces its probe",
    ),
    "cpu/keras/_model/hooks.py": Patch(
        what="the constructors of Keras's layers, nodes and models, and the methods that build, run and save a model",
        why="Graphcore's Keras gives a model that is made in an IPUStrategy's scope another class.",
        when="by the fallback's first IPUStrategy",
    ),
    "cpu/_engine/keras_seeds.py": Patch(
        what="Keras 3's SeedGenerator.next",
        why="Each replica must draw random numbers of its own.",
        when="by the fallback's first program, once Keras 3 is loaded",
    ),
    "cpu/_compat/devices.py": Patch(
        what="tf.config's lists of devices, when they are asked for IPUs",
        why="Programs look there for Graphcore's TensorFlow.",
        when=_INSTALL,
    ),
    "cpu/_alias.py": Patch(
        what="sys.modules and sys.meta_path, and the attribute ipu of tensorflow.python",
        why="Programs import the fallback by Graphcore's names.",
        when=_INSTALL,
    ),
    "cpu/keras/_alias.py": Patch(
        what="the attribute ipu of each Keras", why="Programs use it as keras.ipu.", when=_INSTALL
    ),
    "cpu/_compat/batch_norm.py": Patch(
        what="the builder of FusedBatchNormV3, a dispatcher on tf.nn.batch_normalization, and _param_dtype of "
        "Keras 2's BatchNormalization",
        why="Graphcore's TensorFlow takes float16 weights there.",
        when=_INSTALL,
    ),
    "cpu/_compat/qr.py": Patch(
        what="tf.linalg.qr, where it has no float16 kernel", why="Graphcore's TensorFlow has one.", when=_INSTALL
    ),
}
"""By the file that makes the change."""
