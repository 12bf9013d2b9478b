"""The ways of making the fallback `tensorflow.python.ipu`."""

import os
import textwrap

import pytest
import tensorflow as tf
from click.testing import CliRunner

import ipu_optim
from ipu_optim.cli import main
from tests.shared import python

PROGRAM = """
    import importlib, sys
    import tensorflow as tf
    import tensorflow.python.ipu.ops.pipelining_ops
    from tensorflow.python import ipu
    from tensorflow.python.ipu import cross_replica_optimizer, gradient_accumulation, pipelining_ops
    from tensorflow.python.ipu.config import IPUConfig
    from tensorflow.python.ipu.optimizers.cross_replica_optimizer import CrossReplicaOptimizer
    import beside, ipu_optim

    assert pipelining_ops is ipu.ops.pipelining_ops is importlib.import_module("tensorflow.python.ipu.pipelining_ops")
    assert CrossReplicaOptimizer is cross_replica_optimizer.CrossReplicaOptimizer
    assert CrossReplicaOptimizer is ipu.optimizers.CrossReplicaOptimizer
    assert ipu is ipu_optim.ipu
    for statement in ("import tensorflow.python.ipu.absent", "from tensorflow.python.ipu.utils import absent"):
        try:
            exec(statement)
        except ImportError as error:
            print(error)

    def stage(x):
        return x * tf.Variable(1.0)

    def model():
        function = ipu_optim.sgdm(0.25, gradient_accumulation_count=4)
        return pipelining_ops.pipeline(
            [stage, lambda x: x], inputs=[2.0], outfeed_queue=outfeed, **function.pipeline_kwargs
        )

    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    with tf.device("/device:IPU:0"):
        op = ipu.ipu_compiler.compile(model)
    config = IPUConfig()
    config.auto_select_ipus = 4
    config.configure_ipu_system()
    with beside.tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(op)
        print(__name__, sys.argv[1:], session.run(tf.trainable_variables()[0]), session.run(outfeed.dequeue())[0].shape)
    sys.exit(3)
"""


def write(path, text):
    path.write_text(textwrap.dedent(text))
    return path


@pytest.mark.processes
def test_run_a_tensorflow_1_program_on_the_implicit_graph(tmp_path):
    write(tmp_path / "beside.py", "import tensorflow as tf")
    done = python("-m", "ipu_optim", "run", "--tf1", write(tmp_path / "a.py", PROGRAM), "--help", "x", check=False)
    assert done.returncode == 3, done.stderr
    first, second, last = done.stdout.splitlines()
    assert "CPU fallback has no ipu.absent" in first
    assert "CPU fallback has no ipu.utils.absent" in second
    assert last == "__main__ ['--help', 'x'] 0.5 (4, 2)"


@pytest.mark.processes
def test_eager_mode_may_be_disabled_after_it_was_used():
    script = """
        import tensorflow as tf
        from ipu_optim import ipu

        tf.constant(1)
        tf.compat.v1.disable_eager_execution()
        with tf.device("/device:IPU:0"):
            (result,) = ipu.ipu_compiler.compile(lambda: tf.Variable(2.0) * 3)
        ipu.config.IPUConfig().configure_ipu_system()
        with tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.global_variables_initializer())
            print(session.run(result))
    """
    assert python("-c", textwrap.dedent(script)).stdout.strip() == "6.0"


@pytest.mark.processes
def test_run_shows_the_scripts_own_traceback(tmp_path):
    script = write(tmp_path / "a.py", "import tensorflow as tf\nraise EOFError(hasattr(tf, 'Session'))")
    done = python("-m", "ipu_optim", "run", script, check=False)
    assert done.returncode == 1
    assert f'Traceback (most recent call last):\n  File "{script}", line 2' in done.stderr
    assert done.stderr.endswith("EOFError: False\n")


@pytest.mark.processes
def test_the_pytest_flag_is_opt_in_and_reaches_conftest(tmp_path):
    write(tmp_path / "conftest.py", "import sys\nEARLY = 'tensorflow.python.ipu' in sys.modules")
    write(tmp_path / "test_a.py", "import conftest\ndef test_it(): assert conftest.EARLY")
    assert "1 passed" in python("-m", "pytest", "--ipu-fallback", cwd=tmp_path).stdout
    assert "1 failed" in python("-m", "pytest", cwd=tmp_path, check=False).stdout


@pytest.mark.processes
@pytest.mark.parametrize(("forced", "expected"), [("", "the SDK"), ("cpu", "ipu_optim.cpu.ipu")])
def test_install_shadows_an_sdk_only_when_told(forced, expected):
    script = """
        import sys, types, tensorflow, ipu_optim
        sys.modules["tensorflow.python.ipu"] = types.ModuleType("the SDK")
        ipu_optim.install()
        ipu_optim.install()
        print(sys.modules["tensorflow.python.ipu"].__name__)
    """
    done = python("-c", textwrap.dedent(script), env={**os.environ, "IPU_OPTIM_BACKEND": forced})
    assert done.stdout.strip() == expected


def test_a_missing_attribute_says_so():
    with pytest.raises(AttributeError, match=r"CPU fallback has no ipu\.ops\.nn_ops\.absent"):
        ipu_optim.ipu.nn_ops.absent()


def test_info():
    lines = dict(line.split(None, 1) for line in CliRunner().invoke(main, ["info"]).stdout.splitlines())
    assert (lines["ipu-optim"], lines["tensorflow"]) == (ipu_optim.__version__, tf.__version__)
    assert lines["backend"].startswith("cpu, because ")


@pytest.mark.parametrize(
    ("statement", "error", "advice"),
    [
        ("ipu.keras", AttributeError, "keras.ipu"),
        ("from ipu_optim.cpu.ipu import keras", ImportError, "keras.ipu"),
        ("ipu.utils.create_ipu_config()", AttributeError, "IPUConfig"),
        ("from ipu_optim.cpu.utils import auto_select_ipus", ImportError, "IPUConfig"),
    ],
)
def test_what_the_sdk_has_removed_is_not_there(statement, error, advice):
    ipu_optim.ipu.ipu_strategy.IPUStrategy()  # It imports the fallback's own Keras package.
    with pytest.raises(error, match=f"was removed.*{advice}"):
        exec(statement, {"ipu": ipu_optim.ipu})


@pytest.mark.processes
def test_tensorflow_lists_ipus(tmp_path):
    script = """
        import tensorflow as tf

        print(*(each.name for each in tf.config.list_logical_devices("IPU") + tf.config.list_physical_devices("IPU")))
        print(len(tf.config.experimental.list_physical_devices(device_type="CPU")))
        try:
            import tensorflow.python.ipu.keras
        except ImportError as error:
            print(error)
    """
    ipus, cpus, error = python("-m", "ipu_optim", "run", write(tmp_path / "a.py", script)).stdout.splitlines()
    assert (ipus, cpus) == ("/device:IPU:0 /device:IPU:1 /physical_device:IPU:0", "1")
    assert "ipu.keras was removed" in error
