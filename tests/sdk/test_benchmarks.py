"""The benchmarks run, on the fallback and with only what the SDK has. Their times are not tested."""

import json

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

from benchmarks import __main__, by_hand, emitted, timing, workloads
from benchmarks.sections import cost, growth, startup
from ipu_optim import adam
from ipu_optim.training import train
from tests.sdk import stand_in
from tests.shared import ROOT

SMOKE = timing.Effort(rounds=2, peers=False, smoke=True)


def run(folder, *arguments):
    result = CliRunner().invoke(__main__.main, [*arguments, "--smoke", "--output", str(folder)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads((folder / "results.json").read_text())


def test_on_the_fallback(tmp_path):
    results = run(tmp_path, "update", "pipeline", "factory", "--no-peers")
    assert results["backend"] == "cpu" and results["smoke"]
    assert [len(table["rows"]) for table in results["tables"]] == [4, 6, 3, 3]
    assert all(len(row["samples_ms"]) == 2 for table in results["tables"] for row in table["rows"])
    assert "Backend cpu" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_keras_fit(tmp_path):
    (table,) = run(tmp_path, "keras_fit")["tables"]
    assert len(table["rows"]) == (6 if hasattr(tf.keras, "ops") else 4)


@pytest.mark.slow
def test_on_the_stand_in(sdk, tmp_path, monkeypatch):
    monkeypatch.setattr(sdk.config, "attachable_ipus", 2)
    results = run(tmp_path, "update", "factory", "--no-peers")
    assert results["backend"] == "ipu" and len(results["tables"]) == 3
    assert startup.first_run(workloads.OURS, True, 10, replicas=2) == "4 IPUs cannot be attached"


def test_with_no_feature_on_a_factory_adds_no_op_and_no_state_to_a_hand_written_function():
    ours, theirs = (
        emitted.costs(make, [(3, 2)]) for make in (lambda _: adam(learning_rate=1), by_hand.optimizer_function)
    )
    assert (ours["micro_batch_ops"], ours["state_per_parameter"]) == (theirs["micro_batch_ops"], 8)
    assert theirs["state_per_parameter"] == 8
    assert emitted.costs(lambda _: adam(learning_rate=1, loss_scale=2), [(3, 2)])["micro_batch_ops"] > 0


@pytest.mark.slow
def test_the_sections_that_use_new_processes(monkeypatch):
    monkeypatch.setattr(growth, "in_new_process", lambda function, **arguments: function(**arguments))
    base, more_micro_batches = next(growth.run(SMOKE)).rows
    assert base["graph_nodes"] == more_micro_batches["graph_nodes"] > 100
    monkeypatch.setattr(startup, "in_new_process", lambda function, **arguments: function(**arguments))
    timed = [[row["median_ms"] > 0 for row in table.rows] for table in startup.run(SMOKE)]
    assert timed == [[True] * 2, [True] * 3, [True] * 2, [True] * 2]


@pytest.mark.slow
def test_the_cost_table_is_the_same_on_the_sdk():
    rows = next(cost.run(SMOKE)).rows
    with stand_in.in_use():
        assert next(cost.run(SMOKE)).rows == rows
    by_name = {row["name"]: row for row in rows}
    state = {
        "sgd": 0,
        "sgdm": 4,
        "adam": 8,
        "adam, float16 weights": 12,
        "adam, float16 weights and no master_weights": 8,
    }
    assert {name: by_name[name]["state_per_parameter"] for name in state} == state
    assert (by_name["lamb"]["collectives"], by_name["lamb"]["exchanged_per_parameter"]) == (4, 4)
    assert by_name["adam, a weight output"]["exchanged"] == by_name["adam"]["exchanged"] + 4
    pure = "float16 weights and gradient_dtype, and no master_weights"
    for title, right in ("float16 weights", (6, 4)), (pure, (4, 2)):
        row = by_name[f"adam, {title}"]
        assert (row["held_per_parameter"], row["exchanged_per_parameter"]) == right


@pytest.mark.parametrize("fault", [{"loss_scale": 1e9}, {"clip_norm": 1e9}, {"loss_scale": np.nan}])
def test_a_contestant_that_does_other_work_is_refused(fault):
    work = workloads.bert_update(smoke=True)
    builders = {"right": lambda: by_hand.update(work), "wrong": lambda: by_hand.update(work._replace(**fault))}
    with pytest.raises(timing.Disagreement, match="wrong"):
        timing.race("Update", builders, SMOKE, initial=work.weights)


def test_contestants_take_turns():
    order = []
    builders = {name: lambda name=name: timing.Contestant(lambda: order.append(name), list) for name in "ab"}
    timing.race("Order", builders, SMOKE, initial=None)
    assert "".join(order) == "ab" + "aabb" + "bbaa"


@pytest.mark.slow
def test_the_sweeps_config_trains_in_both_precisions(tmp_path):
    source, settings = ROOT / "benchmarks/sweep.yaml", ["task.batch_size=2", "loss_scale=1024", "epsilon=1e-4"]
    full, half = (
        train(
            source, run_dir=tmp_path / dtype, steps=1, settings=[*settings, f"task.dtype={dtype}"], quiet=True
        ).weights
        for dtype in ("float32", "float16")
    )
    assert all(half[name].dtype == np.float16 and np.allclose(half[name], full[name], atol=3e-3) for name in full)
