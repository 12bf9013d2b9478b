"""Reads the stand-in's profiles, with the names that Graphcore's tests and tutorials use."""

import json
from pathlib import Path
from types import SimpleNamespace as Record


def openReport(path):
    totals = [Record(includingGaps=size, excludingGaps=size - 1) for size in json.loads(Path(path).read_text())]
    return Record(compilation=Record(tiles=[Record(memory=Record(total=total)) for total in totals]))
