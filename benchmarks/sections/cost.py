"""What does the step cost an IPU in memory and in exchange? This is counted, so it needs none."""

from __future__ import annotations

from typing import Any, Iterator

import ipu_optim
from benchmarks import emitted, workloads
from benchmarks.timing import Effort, Table

_NO_COPY = {"master_weights": False}
_PURE = {**_NO_COPY, "gradient_dtype": "float16"}
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "dynamic scale and clip_norm": ("float32", {"loss_scale": "dynamic", "clip_norm": 1}),
    "a weight output": ("float32", {"outputs": ("loss", "weight")}),
    "moving_average": ("float32", {"moving_average": 0.999}),
    "float16 weights": ("float16", {}),
    "float16 weights and no master_weights": ("float16", _NO_COPY),
    "the same, with a float16 m": ("float16", {**_NO_COPY, "state_dtype": {"m": "float16"}}),
    "float16 weights and gradient_dtype, and no master_weights": ("float16", _PURE),
    "the same, with an auto scale, clip_norm and a weight output": (
        "float16",
        {**_PURE, "loss_scale": "auto", "clip_norm": 1, "outputs": ("loss", "weight")},
    ),
}


def run(effort: Effort) -> Iterator[Table]:
    weights = workloads.mlp(effort.smoke).weights
    config = ipu_optim.ipu.config.IPUConfig()
    ipu_optim.expose_overflow(config)  # A dynamic scale asks for it, though nothing runs.

    def row(title: str, name: str, dtype: str = "float32", **options: Any) -> dict[str, Any]:
        function = ipu_optim.get(name)(learning_rate=workloads.RATE, **options)
        costs = emitted.costs(lambda _: function, [weight.shape for weight in weights], dtype)
        del costs["micro_batch_ops"]
        return {"name": title, **costs}

    rows = [row(name, name) for name in ipu_optim.available()]
    rows += [row(f"adam, {title}", "adam", dtype, **options) for title, (dtype, options) in _VARIANTS.items()]
    notes = [
        f"For the MLP's {sum(weight.size for weight in weights):,} parameters in {len(weights)} tensors. Bytes "
        "exchanged are what each replica hands to the collectives. Bytes held on chip are those of the weights "
        "and of the pipeline's accumulators; the optimizer's state is offloaded by default."
    ]
    yield Table("Cost of one update, from the emitted graph", notes, rows)
