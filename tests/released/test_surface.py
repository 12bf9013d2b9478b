"""A program that was written against a release's names, parameters and flags still finds them."""

import json
from pathlib import Path

import pytest

from tests.released.surface import surface
from tests.shared import python

RELEASED = json.loads((Path(__file__).parent / "format-1" / "surface.json").read_text())


def breaks(released, now):
    """List what a call that worked before would trip over. Optional parameters may be added."""
    positional = [[name for name, kind, _ in each if kind.startswith("POSITIONAL")] for each in (released, now)]
    found = [f"{p[0]} is gone or has changed" for p in released if p not in now]
    required = [name for name, kind, default in now if default is None and not kind.startswith("VAR")]
    found += [f"{name} is new and required" for name in required if name not in [p[0] for p in released]]
    return found + ["the order has changed"] * (positional[1][: len(positional[0])] != positional[0])


def test_everything_that_was_released_is_still_there():
    pytest.importorskip("optuna")
    now = surface()
    assert [name for name in RELEASED if name not in now] == []
    problems = {name: breaks(parameters, now[name] or []) for name, parameters in RELEASED.items() if parameters}
    assert {name: found for name, found in problems.items() if found} == {}


A, B = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize("now", [[A], [B, A], [A, [*B[:2], "2"]], [A, B, ["c", "KEYWORD_ONLY", None]]])
def test_a_break_is_noticed(now):
    assert breaks([A, B], now)
    assert not breaks([A, B], [A, B, ["c", "KEYWORD_ONLY", "None"]])


def test_the_pytest_flag():
    assert "--ipu-fallback" in python("-m", "pytest", "--help").stdout
