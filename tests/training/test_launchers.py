"""Which launchers make a process one of Horovod's workers. The tests' Horovod has no MPI, so it is mocked."""

import json

import pytest

from tests.shared import ROOT, python

HOROVOD = """
import os
Sum, started = "sum", []
init, is_initialized, rank = lambda: started.append(1), lambda: bool(started), lambda: 0
size = lambda: int(os.environ["SIZE_IN_HOROVOD"])
allreduce = lambda tensor, **_: tensor
"""
PROGRAM = """
import json, os, sys, warnings
import tensorflow, ipu_optim

def outcome(size, **variables):
    '''Connect in a fork, since a process joins only once.'''
    if not os.fork():
        os.environ.update(variables, SIZE_IN_HOROVOD=str(size))
        sys.path.insert(0, sys.argv[1]) if size else sys.modules.update(horovod=None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ipu_optim.ConfigWarning)
            count = ipu_optim.connect().count
        told = " ".join(str(each.message) for each in caught if each.category is ipu_optim.ConfigWarning)
        print(json.dumps([count, told]), flush=True)
        os._exit(0)
    os.wait()

for size, variables in json.loads(sys.argv[2]):
    outcome(size, **variables)
"""
ONE_WORKER = json.dumps({"cluster": {"worker": ["127.0.0.1:2222"]}, "task": {"type": "worker", "index": 0}})
CASES = {
    "mpich": (2, {"PMI_SIZE": "2"}, 2, ""),
    "mvapich": (2, {"MV2_COMM_WORLD_SIZE": "2"}, 2, ""),
    "jsrun": (2, {"JSM_NAMESPACE_SIZE": "2"}, 2, ""),
    "one_process": (2, {"PMI_SIZE": "1"}, 1, ""),
    "tf_config": (2, {"PMI_SIZE": "2", "TF_CONFIG": ONE_WORKER}, 1, ""),
    "no_horovod": (None, {"PMI_SIZE": "2"}, 1, "PMI_SIZE=2 says that several processes were started"),
    "another_mpi": (1, {"OMPI_COMM_WORLD_SIZE": "2"}, 1, "Build Horovod with the launcher's MPI"),
}
"""The size that Horovod finds, if it is installed; the environment; and the count and the warning that follow."""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "horovod").mkdir()
    (site / "horovod/__init__.py").touch()
    (site / "horovod/tensorflow.py").write_text(HOROVOD)
    lines = python("-c", PROGRAM, site, json.dumps([case[:2] for case in CASES.values()]), cwd=ROOT).stdout.splitlines()
    assert len(lines) == len(CASES)
    return dict(zip(CASES, map(json.loads, lines)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_workers_join_or_say_why_not(outcomes, name):
    (count, told), (*_, expected, warning) = outcomes[name], CASES[name]
    assert (count, bool(told)) == (expected, bool(warning))
    assert warning in told
