"""A process that was started as one of several joins the others, or is refused. Horovod and PopDist are mocked."""

import json
import sys
from types import SimpleNamespace

import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import BackendError, ConfigError, sgd
from ipu_optim.replicas import strategy, workers
from tests.harness import train, updated
from tests.sdk import stand_in

ALONE = "IPU_OPTIM_TRAIN_ALONE"
SIZES = ["HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE"]


def tf_config(**jobs):
    cluster = {job: [f"{job}{index}.invalid:2222" for index in range(count)] for job, count in jobs.items()}
    return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}})


SEVERAL = {
    "workers": ("TF_CONFIG", tf_config(worker=2)),
    "chief": ("TF_CONFIG", tf_config(chief=1, worker=1)),
    "master": ("TF_CONFIG", tf_config(master=1, worker=1)),
    **{name: (name, "2") for name in SIZES},
}


@pytest.fixture(autouse=True)
def unconnected(monkeypatch):
    monkeypatch.setattr(workers, "_connected", None)


@pytest.fixture
def horovod(monkeypatch):
    """Install a Horovod that finds so many processes, all with this one's values, or with None remove it."""

    def install(size):
        started = []
        hvd = SimpleNamespace(init=lambda: started.append(1), is_initialized=lambda: bool(started), Sum=None)
        hvd.rank, hvd.size, hvd.allreduce = lambda: 0, lambda: size, lambda tensor, **_: size * tensor
        monkeypatch.setitem(sys.modules, "horovod", size and SimpleNamespace(tensorflow=hvd))
        monkeypatch.setitem(sys.modules, "horovod.tensorflow", hvd)
        if not size:
            del sys.modules["horovod.tensorflow"]
        return hvd

    for name in "GLOO_TIMEOUT", "STALL_CHECK_TIME", "STALL_SHUTDOWN_TIME":  # Otherwise connect() leaves them set.
        monkeypatch.setenv(f"HOROVOD_{name}_SECONDS", "300")
    return install


def one_step(**options):
    return updated(sgd(1, **options), {"w": 0.0}, [{"w": 3}])[1][0][0]


@pytest.mark.parametrize("case", SEVERAL)
def test_an_update_without_connect_is_refused_unless_it_is_meant(case, monkeypatch):
    monkeypatch.setenv(*SEVERAL[case])
    with pytest.raises(ConfigError, match=rf"{SEVERAL[case][0]}.*train alone.*connect\(\).*{ALONE}=1"):
        one_step()
    monkeypatch.setenv(ALONE, "1")
    assert (one_step(replicas=1), ipu_optim.connect().count) == (-3, 1)


def test_a_pipeline_without_connect_is_refused(mode, monkeypatch):
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    with pytest.raises(ConfigError, match=r"connect\(\)"):
        train(sgd(1), [[1]], mode)


def test_a_strategy_within_one_process_does_not_join_the_others(monkeypatch):
    two_devices = SimpleNamespace(num_replicas_in_sync=2, extended=SimpleNamespace(worker_devices=["CPU:0", "CPU:1"]))
    monkeypatch.setattr(strategy, "current", lambda: two_devices)
    monkeypatch.setenv(*SEVERAL["workers"])
    with pytest.raises(ConfigError, match="MultiWorkerMirroredStrategy"):
        one_step()


@pytest.mark.parametrize(
    "variables",
    [{"PMI_SIZE": "1"}, {"PMI_SIZE": "2", "TF_CONFIG": tf_config(worker=1)}, {"TF_CONFIG": "{}"}],
    ids=["one_process", "tf_config_wins", "no_cluster"],
)
def test_a_single_worker_needs_no_connect(variables, horovod, monkeypatch):
    horovod(2)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (one_step(), ipu_optim.connect().count) == (-3, 1)


@pytest.mark.parametrize("name", SIZES)
def test_connect_joins_through_horovod(name, horovod, monkeypatch):
    horovod(2)
    monkeypatch.setenv(name, "2")
    assert (ipu_optim.connect().count, one_step(scale_learning_rate="linear")) == (2, -6)


def test_a_program_that_starts_horovod_itself_needs_no_connect(horovod, monkeypatch):
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    horovod(2).init()
    assert one_step(scale_learning_rate="linear") == -6


@pytest.mark.parametrize(("size", "cause"), [(None, "Horovod does not load"), (1, "with the launcher's MPI")])
def test_connect_refuses_processes_that_it_cannot_join(size, cause, horovod, monkeypatch):
    horovod(size)
    monkeypatch.setenv("PMI_SIZE", "2")
    with pytest.raises(BackendError, match=f"PMI_SIZE=2.*{cause}.*{ALONE}=1"):
        ipu_optim.connect()
    monkeypatch.setenv(ALONE, "1")
    assert (ipu_optim.connect().count, one_step()) == (1, -3)


@pytest.mark.parametrize("case", ["workers", "PMI_SIZE"])
def test_one_of_several_workers_starts_no_workers_of_its_own(case, monkeypatch):
    monkeypatch.setenv(*SEVERAL[case])
    with pytest.raises(ConfigError, match=f"--workers starts a run of its own, but {SEVERAL[case][0]}"):
        workers.connect_locally(0, 2, [], 1)


@pytest.mark.parametrize("name", [ALONE, "PMI_SIZE"])
def test_a_variable_that_cannot_be_read(name, monkeypatch):
    monkeypatch.setenv(name, "some")
    with pytest.raises(ConfigError, match=name):
        ipu_optim.connect()


@pytest.fixture
def sdk(monkeypatch):
    """The stand-in SDK, in one of two processes under Open MPI."""
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with stand_in.in_use() as package:
        yield package


def by_poprun(monkeypatch):
    monkeypatch.setitem(sys.modules, "popdist", SimpleNamespace(isPopdistEnvSet=lambda: True))


def test_on_the_sdk_an_update_without_popdist_is_refused(sdk, mode, monkeypatch):
    with pytest.raises(ConfigError, match=rf"OMPI_COMM_WORLD_SIZE=2.*connect\(\).*poprun.*{ALONE}=1"):
        train(sgd(1), [[3]], mode)
    with pytest.raises(BackendError, match=f"poprun.*{ALONE}=1"):
        ipu_optim.connect()
    monkeypatch.setenv(ALONE, "1")
    assert train(sgd(1), [[3]], mode).w == -3


def test_under_poprun_a_graph_may_be_built_before_the_device_is_configured(sdk, monkeypatch):
    by_poprun(monkeypatch)
    assert train(sgd(1), [[3]], "graph").w == -3


def test_under_poprun_the_device_must_be_configured_for_it(sdk, monkeypatch):
    by_poprun(monkeypatch)
    with pytest.raises(ConfigError, match="set_ipu_config"):
        train(sgd(1), [[3]], "function")


def test_popdist_averages_on_the_device_and_not_on_the_host(sdk):
    popdist, config = sdk.distributed.popdist_strategy.PopDistStrategy(), sdk.config.IPUConfig()
    config.auto_select_ipus = 2
    popdist.update_ipu_config(config)
    config.configure_ipu_system()
    infeed = sdk.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices([1.0, 2.0, 3.0, 10.0]))
    infeed.initializer  # noqa: B018
    with popdist.scope():
        weight, optimizer = tf.Variable(0.0), sgd(1).optimizer()

    @tf.function
    def program():
        sdk.loops.repeat(1, lambda gradient: optimizer.minimize(weight * gradient), infeed_queue=infeed)

    popdist.run(program)
    assert weight.numpy() == -4
    with pytest.raises(ConfigError, match="on the device"):
        one_step()
