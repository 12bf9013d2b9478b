"""The best stages for a Keras model, against brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu_optim
from ipu_optim import plan
from ipu_optim._compat.keras import keras
from ipu_optim.planning.splitting import best_split
from tests.pipelined_keras.models import assign, scope
from tests.planning.programs import column


def cuts(layers, stages):
    for inner in itertools.combinations(range(1, layers), stages - 1):
        yield list(zip((0, *inner), (*inner, layers)))


def as_list(ranges):
    return [stage for stage, (start, stop) in enumerate(ranges) for _ in range(start, stop)]


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 9)), min_size=2, max_size=9),
    st.integers(2, 4),
    st.sets(st.integers(1, 8), max_size=2),
    st.integers(5, 60),
)
def test_the_search(layers, stages, joined, memory):
    flops, sizes = zip(*layers)

    def fits(stage, start, stop):
        return sum(sizes[start:stop]) + (stages - 1 - stage) * sizes[start] <= memory

    allowed = {
        tuple(as_list(ranges)): max(sum(flops[start:stop]) for start, stop in ranges)
        for ranges in cuts(len(layers), stages)
        if all(start not in joined and fits(stage, start, stop) for stage, (start, stop) in enumerate(ranges))
    }
    found = best_split(flops, stages, joined, fits)
    assert allowed[tuple(found[1])] == found[0] == min(allowed.values()) if allowed else found is None


def planned(make, stages, **options):
    def program():
        with scope(4):
            model = assign(make(), *stages)
            model.set_pipelining_options(12)
            model.compile(ipu_optim.adam(0.1).keras_optimizer(), "mse", steps_per_execution=12)
            model.fit(np.ones((48, 6), "f"), np.ones((48, 6), "f"), batch_size=2, verbose=0)

    return plan(program, **options)


def residual():
    x = keras.Input([6])
    wide = keras.layers.Dense(40, "tanh")(x)
    hidden = keras.layers.Add()([wide, keras.layers.Dense(40, "tanh")(wide)])
    return keras.Model(x, keras.layers.Dense(6)(keras.layers.Dense(90, "tanh")(hidden)))


def test_a_model_against_the_plans_of_all_its_splits():
    plans = {tuple(as_list(ranges)): planned(residual, as_list(ranges)) for ranges in cuts(5, 3)}
    slowest = {stages: max(stage.flops for stage in made.stages) for stages, made in plans.items()}
    needed = {stages: max(s.on_chip_bytes + s.stash_bytes for s in made.stages) for stages, made in plans.items()}
    assert column(plans[0, 1, 1, 2, 2], "state_bytes") == [8 * 280, 8 * 1640, 8 * (3690 + 546)]
    for memory in (max(needed.values()), min(needed.values())):
        split = planned(residual, (0, 1, 2, 2, 2), ipu_memory=memory).split
        assert needed[tuple(split.assignment)] <= memory
        allowed = [slowest[stages] for stages in plans if needed[stages] <= memory]
        assert split.slowest_flops == slowest[tuple(split.assignment)] == min(allowed)
    made = planned(residual, (0, 1, 2, 2, 2), ipu_memory=min(needed.values()) - 1)
    assert made.split is None and "No cut of the layers" in made.advice[-1]


@pytest.mark.representatives(2)
@pytest.mark.parametrize("tie", ["shared", "kernel_regularizer", "activity_regularizer", None])
def test_it_advises_no_split_that_would_be_refused(tie):
    def make():
        x, options = keras.Input([6]), {tie: "l2"} if tie and tie != "shared" else {}
        first = keras.layers.Dense(6, **options)
        hidden = first(keras.layers.Activation("tanh")(x))
        hidden = (first if tie == "shared" else keras.layers.Dense(6))(hidden)
        return keras.Model(x, hidden)

    assert planned(make, (0, 1, 1)).split.assignment == ([0, 1, 1] if tie else [0, 0, 1])
