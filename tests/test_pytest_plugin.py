"""What users' own tests get from the plugin."""

import textwrap

import pytest

from tests.shared import python

FILES = {
    "conftest.py": """
        import pytest, tensorflow as tf
        from tensorflow.python import ipu

        def configure(count):
            config = ipu.config.IPUConfig()
            config.auto_select_ipus = count
            config.configure_ipu_system()

        def ipus():
            try:
                return ipu.utils.get_num_of_ipus_in_device("/device:IPU:0")
            except tf.errors.FailedPreconditionError:
                return None

        def drawn():
            return float(ipu.ipu_strategy.IPUStrategy().run(tf.function(lambda: tf.random.uniform([]))))
    """,
    "test_a.py": """
        from conftest import *

        def test_one_that_configures(): configure(4)
        def test_one_that_forgot(): assert ipus() is None

        def test_the_fixture(ipu_strategy):
            strategy = ipu_strategy(4)
            assert tf.distribute.get_strategy() is strategy
            assert strategy.run(tf.function(lambda: ipu.cross_replica_ops.cross_replica_sum(1.0))) == 4
            assert ipu_strategy(2) is tf.distribute.get_strategy() and ipus() == 2
            config = ipu.config.IPUConfig()
            config.auto_select_ipus = 8
            assert ipu_strategy(2, config) and ipus() == 2
            assert ipu_strategy(config=config) and ipus() == 8

        def test_after_the_fixture(): assert ipus() is None and not tf.distribute.has_strategy()

        @pytest.mark.ipu_hardware
        def test_on_hardware(): assert False
    """,
    "test_b.py": """
        from conftest import *

        @pytest.fixture(scope="module", autouse=True)
        def two():
            configure(2)
            ipu.utils.reset_ipu_seed(1)

        NUMBERS = []

        @pytest.mark.parametrize("again", range(2))
        def test_a_module_fixture_holds(again):
            NUMBERS.append(drawn())
            assert ipus() == 2 and len(set(NUMBERS)) == 1
            configure(8)

        class TestNarrower:
            @pytest.fixture(scope="class", autouse=True)
            def sixteen(self): configure(16)
            def test_it_wins(self): assert ipus() == 16

        def test_and_ends(): assert ipus() == 2
    """,
    "test_c.py": """
        from conftest import *
        configure(32)
        def test_what_the_module_did_holds(): assert ipus() == 32
    """,
    "test_d.py": """
        from conftest import *
        def test_nothing_is_left(): assert ipus() is None
    """,
}


@pytest.mark.processes
def test_each_test_starts_from_what_its_own_scopes_have_set_up(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    output = python("-m", "pytest", "--ipu-fallback", "--strict-markers", "-rs", cwd=tmp_path).stdout
    assert "10 passed, 1 skipped" in output and "needs real IPUs, and the backend is cpu" in output
