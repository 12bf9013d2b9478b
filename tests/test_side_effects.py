"""What the package does to the process that it runs in."""

import re

import pytest

from ipu_optim._compat.patches import PATCHES
from tests.shared import ROOT, python

PACKAGE = ROOT / "ipu_optim"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def files_with(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text, re.MULTILINE)}


def test_frames_are_read_in_one_file():
    assert files_with(r"_getframe|currentframe|inspect\.stack|\.f_(locals|back)") == {"_compat/stack.py"}


def test_the_collector_is_searched_in_one_file():
    assert files_with(r"^[^#\n]*gc\.get_(referrers|objects)") == {"_compat/collector.py"}


@pytest.mark.processes
def test_searching_the_collector_when_a_collection_is_due():
    script = """if True:
        import gc
        import tensorflow as tf
        from ipu_optim._compat.collector import referrers_of

        gc.disable()
        tensors = [tf.constant(1.0) for _ in range(500)]
        gc.set_threshold(gc.get_count()[0] + 50)
        gc.enable()
        found = referrers_of(tensors[0])
        print(any(each is tensors for each in found), gc.isenabled())
    """
    assert python("-c", script).stdout.split() == ["True", "True"]


def test_every_patch_is_listed():
    assigns = r"^ +(tf|keras|gen_\w+|cls)(\.\w+)*\.(__\w+__|ipu|cast|[a-z]\w*_\w+) = |sys\.meta_path\."
    mechanisms = {"_compat/intercepting.py", "_compat/keras.py"}
    assert files_with(rf"\bintercept(_models)?\(|{assigns}") - mechanisms == set(PATCHES)


@pytest.mark.processes
def test_importing_and_making_a_factory_change_no_foreign_class():
    script = """if True:
        import gc, tensorflow as tf
        tf.keras.layers.Dense(1)
        foreign = ("keras", "tf_keras", "tensorflow")
        LAZY = "__slotnames__", "__annotations__"  # Python adds these when they are first asked for.
        classes = [c for c in gc.get_objects() if type(c) is not tf.Variable and issubclass(type(c), type)]
        before = {id(c): (c, dict(vars(c))) for c in classes if str(vars(c).get("__module__")).split(".")[0] in foreign}

        def changed():
            differs = lambda c, old: [k for k, v in vars(c).items() if old.get(k) is not v and k not in LAZY]
            return sorted({c.__name__ for c, old in before.values() if differs(c, old)})

        import ipu_optim
        function = ipu_optim.adam(0.1, loss_scale="auto")
        print(changed())
        function.pipeline_kwargs
        print(changed())
    """
    at_first, before_a_pipeline = python("-c", script).stdout.splitlines()[-2:]
    assert at_first == "[]"
    assert "Layer" in before_a_pipeline or "Variable" in before_a_pipeline
