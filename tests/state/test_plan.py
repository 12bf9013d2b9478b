"""Properties of `normalize` and `plan_restore`, on plain values. `carried_out` stands in for the store."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_optim.state.layout import CohortLayout, Layout, SlotLayout, WeightLayout
from ipu_optim.state.migrations import normalize
from ipu_optim.state.plan import FIRST_COHORT, Policy, plan_restore
from ipu_optim.state.snapshot import Notes, Raw

NAMES = "abcd"
SHARED_AGE = 7
FLOAT32 = np.dtype("float32")
USUAL_SLOT = SlotLayout((1,), FLOAT32)
some_names = st.sets(st.sampled_from(NAMES))
ages = st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["shared", 3, 5, SHARED_AGE]))
cohorts = st.dictionaries(st.sampled_from(NAMES), st.integers(0, 2))


def saved(ages, algorithm="adam", **scalars):
    """Return a file in which each weight's `m` is its place in the alphabet. The scalar `t` is its age."""
    own = {name: {} if age == "shared" else {"t.per_weight": np.float32(age)} for name, age in ages.items()}
    slots = {name: {"m": np.float32([ord(name)]), **own[name]} for name in ages}
    return Raw({"applied_steps": np.int32(9), "t": np.float32(SHARED_AGE), **scalars}, slots, Notes(algorithm))


def layout(cohort_of=None, *, traced=False, grouped=(), slot=USUAL_SLOT, **options):
    """Cohort 0 is the first."""
    weights = {n: WeightLayout(n, (1,), "adam", {"m": slot}, {"t": np.float32(0)}, n in grouped) for n in NAMES}
    members = {number: [n for n, each in (cohort_of or {}).items() if each == number] for number in range(3)}
    built = [CohortLayout(names, number == 0, traced) for number, names in members.items()]
    return Layout("adam", weights, list(NAMES), built, **options)


def age_in(ages, name):
    return {"shared": SHARED_AGE}.get(ages.get(name), ages.get(name, 0))


def carried_out(plan, cohort_of):
    """Return the `t` that each weight reads after the restore."""
    found = {}
    for name in NAMES:
        tag = plan.new_cohorts.get(name, FIRST_COHORT if cohort_of.get(name) == 0 else "own")
        if tag is None:
            assert plan.first_cohort_is_taken or not plan.assignments[None, "t"]
        found[name] = (
            0 if tag is None else plan.assignments[(None, "t") if tag == FIRST_COHORT else (name, "t.per_weight")]
        )
    return found


@settings(max_examples=300)
@given(ages, cohorts, st.booleans(), some_names)
def test_each_weight_gets_its_own_state_and_age_or_the_plan_has_a_problem(ages, cohort_of, traced, grouped):
    grouped = {name for name in grouped if cohort_of.get(name) != 0}
    plan = plan_restore(normalize(saved(ages)), layout(cohort_of, traced=traced, grouped=grouped), Policy.RESUME)
    right = {name: age_in(ages, name) for name in NAMES}
    is_mixed = any(cohort_of[x] == cohort_of[y] and right[x] != right[y] for x in cohort_of for y in cohort_of)
    assert bool(plan.problems) == (traced and is_mixed)
    if not plan.problems:
        assert carried_out(plan, cohort_of) == right
        assert {key: int(v[0]) for (key, name), v in plan.assignments.items() if name == "m"} == {
            n: ord(n) for n in ages
        }
        assert set(plan.fresh) == set(NAMES) - set(ages)
        assert not (traced and plan.new_cohorts.keys() & cohort_of.keys())
        assert all(plan.new_cohorts.get(name) != FIRST_COHORT for name in grouped)
        tags = plan.new_cohorts
        assert all(right[x] == right[y] for x in tags for y in tags if tags[x] == tags[y])


@given(ages)
def test_a_copy_of_the_shared_scalars_under_each_weight_means_the_same(ages):
    spelt_out = {name: age_in(ages, name) for name in ages}
    first, second = (
        {n: w.scalars["t"] for n, w in normalize(saved(each)).weights.items()} for each in (ages, spelt_out)
    )
    assert first == second == spelt_out


@given(ages.filter(bool), st.sampled_from(["adam", "adamw", "lamb", "sgdm+adam"]), st.sampled_from(list(Policy)))
def test_only_moments_pass_between_algorithms(ages, algorithm, policy):
    plan = plan_restore(normalize(saved(ages, algorithm)), layout(), policy)
    fits = (
        algorithm.startswith("adam")
        or policy is Policy.MOMENTS
        or (algorithm, policy.name) == ("sgdm+adam", "WEIGHTS_ADDED")
    )
    assert bool(plan.problems) != fits
    assert ((None, "applied_steps") in plan.assignments) == (fits and policy is Policy.RESUME)


@given(
    st.lists(st.integers(-64, 64), max_size=3),
    st.sampled_from(["float32", "float16"]),
    st.sampled_from(["float32", "float16"]),
    st.sampled_from([None, 1, 2, 8]),
)
def test_a_window_keeps_its_gradients_or_the_plan_has_a_problem(gradients, old, new, count):
    def accumulator(dtype):
        value = np.sum(gradients) if dtype == "float32" else np.sum(gradients) / max(len(gradients), 1)
        return {"float32": "micro_batch_sum", "float16": "micro_batch_mean"}[dtype], np.array([value], dtype)

    raw = saved({"a": "shared"}, micro_batches=np.int32(len(gradients)))
    raw.slots["a"].update([accumulator(old)])
    plan = plan_restore(normalize(raw), layout(accumulation_count=count, gradient_dtype=new), Policy.RESUME)
    assert bool(plan.problems) == (bool(gradients) and count in (None, 1))
    if gradients and not plan.problems:
        name, right = accumulator(new)
        np.testing.assert_allclose(plan.assignments["a", name], right, rtol=1e-3)
        assert plan.assignments[None, "micro_batches"] == len(gradients)


@given(st.floats(2.0**-20, 2.0**20, width=32), st.booleans())
def test_a_slot_keeps_its_meaning_in_another_dtype(value, holds_squares):
    value = value if holds_squares else min(max(value, 2.0**-10), 2.0**15)
    raw = Raw({"t": np.float32(1)}, {"a": {"m": np.float32([value])}})
    for dtype in "float16", "float32":
        plan = plan_restore(
            normalize(raw), layout(slot=SlotLayout((1,), np.dtype(dtype), holds_squares)), Policy.RESUME
        )
        raw.slots["a"]["m"] = stored = plan.assignments["a", "m"]
        is_root = holds_squares and dtype == "float16"
        assert stored.dtype == dtype
        np.testing.assert_allclose(np.float64(stored), value**0.5 if is_root else value, rtol=2e-3)


def test_a_slot_of_another_shape_is_a_problem():
    plan = plan_restore(normalize(saved({"a": 3})), layout(slot=SlotLayout((2,), FLOAT32)), Policy.RESUME)
    assert plan.problems == ["the m of a was [1], and is now [2]"]
