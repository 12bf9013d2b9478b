"""The table of a model's stages, in the layout of Graphcore's Keras."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from ipu_optim._compat.keras import keras


def lines(model: Any, assignments: Sequence[Any], width: int) -> Iterator[str]:
    is_chain = isinstance(model, keras.Sequential)
    ends = [int(width * share) for share in ((0.5, 1) if is_chain else (0.4, 0.8, 1))]

    def row(*cells: object) -> str:
        text = ""
        for cell, end in zip(cells, ends):
            text = f"{text and text[:-1] + ' '}{cell}".ljust(end)[:end]
        return text

    def rows(assignment: Any) -> list[str]:
        title = f"{assignment.layer.name} ({type(assignment.layer).__name__})"
        if is_chain:
            return [row(title, assignment.pipeline_stage)]
        first, *others = [layer.name for layer in getattr(assignment, "inbound_layers", ())] or [""]
        title += f" ({getattr(assignment, 'node_index', 0)})"
        return [row(title, first, assignment.pipeline_stage), *(row("", name, "") for name in others)]

    def section(listed: Sequence[Any]) -> Iterator[str]:
        for assignment, following in zip(listed, [*listed[1:], None]):
            if assignment.is_nested_model:
                yield from (f'Nested Model: "{assignment.nested_model.name}"', "-" * width)
                yield from section(assignment.pipeline_stage_assignments)
            else:
                yield from rows(assignment)
                yield ("=" if following is None or following.is_nested_model else "_") * width

    headings = ["Layer (type)"] if is_chain else ["Layer (type) (node index)", "Input Layers"]
    yield from (f'Model: "{model.name}"', "_" * width, row(*headings, "Pipeline Stage"), "=" * width)
    yield from section(assignments)
