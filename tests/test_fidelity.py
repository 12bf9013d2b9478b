"""The tool that runs Graphcore's tests and programs, on a few files that stand in for theirs."""

import textwrap

import pytest
import tensorflow as tf

from fidelity import __main__ as tool
from fidelity.parts import IPU, Part

FILES = {
    f"{IPU}/test_utils/dataset_utils.py": "",
    f"{IPU}/test_utils/hardware_test_utils.py": "",
    f"{IPU}/test_utils/session_utils.py": "",
    f"{IPU}/test_utils/test_case_extensions.py": "",
    "own/some_test.py": """
        import os
        import tensorflow as tf

        class Test(tf.test.TestCase):
            def test_another_message(self):
                with self.assertRaisesRegex(ValueError, "theirs"):
                    raise ValueError("ours")

            def test_another_type(self):
                with self.assertRaisesRegex(ValueError, "ours"):
                    raise TypeError(os.environ["ROUND"])

            def test_skipped(self):
                self.skipTest("no hardware")
    """,
    "own/program.py": """
        import os, sys
        import tensorflow as tf
        from tensorflow.python import ipu

        assert tf.keras.datasets.mnist.load_data()[0][0].shape[1:] == (28, 28)
        open("left_behind", "w").close()
        if os.environ["ROUND"] != sys.argv[1]:
            raise KeyError("too early")
    """,
}


@pytest.mark.processes
@pytest.mark.skipif(not tf.__version__.startswith("2.6."), reason="Graphcore's code needs TensorFlow 2.6")
def test_results_are_counted_kept_and_retried(tmp_path, monkeypatch, capsys):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    parts = {"tests": Part("Tests", ["own/*_test.py"]), "programs": Part("Programs", ["own/program.py third"], False)}
    monkeypatch.setattr(tool, "PARTS", parts)

    def run(name, *arguments):
        monkeypatch.setenv("ROUND", name)
        tool.main([str(tmp_path), "--results", str(tmp_path / "results"), *arguments])
        return capsys.readouterr().out

    first = run("first", "--only", "_test")
    assert "| Tests | 1 of 2 |" in first and "| Programs | 0 of 0, with 1 of 1 files still to run |" in first
    second = run("second")
    assert "test_another_type: TypeError: first" in second and "program.py: KeyError: 'too early'" in second
    assert run("third", "--part", "programs", "--retry").endswith("| Programs | 1 of 1 |\n")
    assert not list(tmp_path.rglob("left_behind"))


def test_a_folder_without_the_sources_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="It needs tensorflow, keras, examples"):
        tool.main([str(tmp_path)])
