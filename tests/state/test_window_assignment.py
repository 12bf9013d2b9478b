"""Properties of which weights share a window."""

from hypothesis import given
from hypothesis import strategies as st

from ipu_optim.step.windows.assignment import FIRST, Assignment

calls = st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=3, unique=True), min_size=1, max_size=8)


@given(calls)
def test_a_weight_stays_in_one_window_and_a_call_adds_to_those_of_its_weights(calls):
    assignment, before = Assignment(), {}
    for number, weights in enumerate(calls):
        windows = assignment.place(weights, (), ())
        assert set(windows) == {assignment.window_of[weight] for weight in weights}
        assert before.items() <= assignment.window_of.items()
        if before.keys().isdisjoint(weights):  # It is another model.
            assert windows == [weights[0] if number else FIRST]
        before = dict(assignment.window_of)
    assert sorted(weight for members in assignment.members.values() for weight in members) == sorted(before)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_models_find_their_windows_again_in_any_order(sizes, random):
    models = [[10 * number + weight for weight in range(size)] for number, size in enumerate(sizes)]
    saved, restored = Assignment(), Assignment()
    for weights in models:
        saved.place(weights, (), ())
    for weights in random.sample(models, len(models)):
        restored.place(random.sample(weights, len(weights)), saved.window_of, saved.members.keys() - {FIRST})
    assert restored.window_of == saved.window_of
