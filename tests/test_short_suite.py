"""The choice of cases for `make test`."""

import itertools
import subprocess
import sys

import pytest

from tests.short_suite import cover


def test_every_pair_of_values_is_covered_by_few_cases():
    cases = list(itertools.product("abc", "def", "ghi", "jk"))
    chosen = [cases[position] for position in cover(cases, "seed")]
    pairs = [{pair for case in some for pair in itertools.combinations(case, 2)} for some in (cases, chosen)]
    assert pairs[0] == pairs[1] and len(chosen) <= 12


def test_the_modes_take_turns():
    cases = list(itertools.product(["graph", "function"], "abc"))
    modes, values = zip(*(cases[position] for position in cover(cases, "seed")))
    assert (set(modes), sorted(values)) == ({"graph", "function"}, ["a", "b", "c"])


def test_tests_that_have_only_a_mode_take_turns():
    assert {tuple(cover([("graph",), ("function",)], seed)) for seed in "abcdefgh"} == {(0,), (1,)}


def test_a_test_without_parameters_is_kept():
    assert cover([()], "seed") == [0]


def test_a_test_that_starts_python_must_say_so():
    with pytest.raises(pytest.fail.Exception, match=r"mark\.processes"):
        subprocess.run([sys.executable, "-c", ""], check=True)
