"""`python -m fidelity.run_tests SOURCES RECORD FILE [CASE...]` runs the cases of a file, except those named.

Error messages are ours, so only an exception's type is compared. Assertions about Poplar's reports are passed over.
"""

from __future__ import annotations

import importlib.util
import re
import sys
import types
import unittest
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow as tf

import ipu_optim
from fidelity import offline
from fidelity.parts import IPU
from fidelity.results import FAILED, PASSED, SKIPPED, Result

_ALIAS = "tensorflow.python.ipu"


def main(sources: str, record: str, file: str, *done: str) -> None:
    ipu_optim.install()
    offline.install(examples=60000)
    _serve_helpers(Path(sources, IPU))
    _compare_only_types()
    tf.compat.v1.flags.FLAGS([file])
    suites: Any = unittest.defaultTestLoader.loadTestsFromModule(_load("graphcore_test", Path(sources, file)))
    for suite in suites:
        for case in suite:
            name = re.sub("0x[0-9a-f]{12}", "", case.id().partition(".")[2])  # An address differs from run to run.
            if name not in done and not name.endswith(".test_session"):  # That is a method of tf.test.TestCase.
                Result(file, name, *_outcome(case)).add_to(Path(record))


def _outcome(case: unittest.TestCase) -> tuple[str, str]:
    ipu_optim.ipu.config.reset_ipu_configuration()
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    for _, trace in result.errors + result.failures:
        print(case.id(), trace, flush=True)
        errors = re.findall(r"^\s*([\w.]+(?:Error|Exception)\b.*)", trace, re.MULTILINE)
        return FAILED, (errors or trace.splitlines())[-1][:300]
    return (SKIPPED, result.skipped[0][1]) if result.skipped else (PASSED, "")


def _load(name: str, path: Path) -> types.ModuleType:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(name: str, module: Any) -> None:
    parent, _, last = name.rpartition(".")
    sys.modules[name] = module
    if parent in sys.modules:
        setattr(sys.modules[parent], last, module)


def _serve_helpers(ipu: Path) -> None:
    """Put Graphcore's helpers for tests where the tests import them from, with mocks for those that need Poplar."""
    helpers = types.ModuleType("test_utils")
    for name in ("dataset_utils", "hardware_test_utils", "session_utils"):
        public = vars(_load(name, ipu / "test_utils" / f"{name}.py"))
        vars(helpers).update({key: value for key, value in public.items() if not key.startswith("_")})
    vars(helpers).update(ReportHelper=mock.MagicMock(), enable_ipu_events=mock.Mock())
    vars(helpers).update(ReportJSON=lambda *_, **__: mock.MagicMock(unsafe=True))
    helpers.ReportHelper.return_value = mock.MagicMock(unsafe=True)
    _serve(f"{_ALIAS}.test_utils", helpers)
    kernels = [f"tensorflow.compiler.plugin.poplar.ops.gen_{name}_ops" for name in ("ipu", "pop_datastream")]
    for name in ("pva", f"{_ALIAS}.ops.functional_ops_grad", *kernels):
        _serve(name, mock.MagicMock())
    for name in re.findall(r"def (assert_\w+)", (ipu / "test_utils/test_case_extensions.py").read_text()):
        setattr(tf.test.TestCase, name, mock.Mock())
    tests = types.ModuleType(f"{_ALIAS}.tests")
    tests.__path__ = [str(ipu / "tests")]
    _serve(f"{_ALIAS}.tests", tests)


def _compare_only_types() -> None:
    def assert_raises(case: unittest.TestCase, kind: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        return unittest.TestCase.assertRaises(case, kind, *args, **kwargs)

    for name in ("Regex", "Regexp", "WithPredicateMatch", "WithLiteralMatch"):
        setattr(tf.test.TestCase, f"assertRaises{name}", assert_raises)


if __name__ == "__main__":
    main(*sys.argv[1:])
