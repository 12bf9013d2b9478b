"""The methods that Graphcore's Keras gives a model."""

from __future__ import annotations

from typing import Any, Callable

from ipu_optim._compat.keras import keras
from ipu_optim.cpu import serving
from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod as Method
from ipu_optim.cpu.ipu_infeed_queue import IPUInfeedQueue
from ipu_optim.cpu.ipu_outfeed_queue import IPUOutfeedQueue
from ipu_optim.cpu.keras._model import assignments, settings, summary
from ipu_optim.cpu.keras._model.extension import extension_of
from ipu_optim.cpu.keras._model.layout import Layout
from ipu_optim.cpu.ops.pipelining_ops import pipeline
from ipu_optim.cpu.optimizers import GradientAccumulationOptimizerV2


class Methods:
    """`self` is the model. The private ones, like the settings under private names, are read by Graphcore's tests."""

    def set_pipelining_options(
        self: Any,
        gradient_accumulation_steps_per_replica: int | None = None,
        device_mapping: list[int] | None = None,
        accumulate_outfeed: bool | None = None,
        gradient_accumulation_reduction_method: Method | str = "sum",
        **pipelining_kwargs: Any,
    ) -> None:
        """Say how a model with stages runs. Further keywords go to `pipeline()`.

        None keeps an earlier value. Each call sets the reduction and the keywords anew.
        """
        extension_of(self).change(
            pipelining_gradient_accumulation_steps_per_replica=settings.checked_count(
                gradient_accumulation_steps_per_replica
            ),
            pipelining_device_mapping=settings.checked_mapping(device_mapping),
            pipelining_accumulate_outfeed=accumulate_outfeed,
            gradient_accumulation_reduction_method=Method.parse(gradient_accumulation_reduction_method),
            pipelining_kwargs=settings.checked_keywords(pipelining_kwargs, pipeline),
        )

    def set_gradient_accumulation_options(
        self: Any,
        gradient_accumulation_steps_per_replica: int | None = None,
        gradient_accumulation_reduction_method: Method | str = "sum",
        use_v2_gradient_accumulation_optimizer: bool = False,
        **gradient_accumulation_optimizer_kwargs: Any,
    ) -> None:
        """Say how a model without stages accumulates. Further keywords go to `GradientAccumulationOptimizerV2`."""
        keywords = settings.checked_keywords(gradient_accumulation_optimizer_kwargs, GradientAccumulationOptimizerV2)
        extension_of(self).change(
            gradient_accumulation_steps_per_replica=settings.checked_count(gradient_accumulation_steps_per_replica),
            gradient_accumulation_reduction_method=Method.parse(gradient_accumulation_reduction_method),
            use_v2_gradient_accumulation_optimizer=use_v2_gradient_accumulation_optimizer,
            gradient_accumulation_optimizer_kwargs=keywords,
        )

    def set_replication_options(self: Any, replicated_metric_reduction_method: Any = "NONE") -> None:
        """Say how the replicas' metrics are combined, in a model without stages."""
        method = settings.ReplicatedMetricReductionMethod.parse(replicated_metric_reduction_method)
        extension_of(self).change(replicated_metric_reduction_method=method)

    def set_asynchronous_callbacks(self: Any, asynchronous: bool = False) -> None:
        """Have batch callbacks called on a thread, for each step of each replica, and not once per execution."""
        extension_of(self).change(asynchronous_callbacks=bool(asynchronous))

    def set_infeed_queue_options(self: Any, **kwargs: Any) -> None:
        """Give keywords to the model's `IPUInfeedQueue`s."""
        extension_of(self).change(infeed_kwargs=settings.checked_keywords(kwargs, IPUInfeedQueue))

    def set_outfeed_queue_options(self: Any, **kwargs: Any) -> None:
        """Give keywords to the model's `IPUOutfeedQueue`s."""
        extension_of(self).change(outfeed_kwargs=settings.checked_keywords(kwargs, IPUOutfeedQueue))

    def get_pipeline_stage_assignment(self: Any) -> list[Any]:
        """Return one assignment for each call of a layer, in the order of the calls. Edit them, and set the list."""
        return assignments.current(self)

    def set_pipeline_stage_assignment(self: Any, pipeline_stage_assignment: list[Any]) -> None:
        """Divide the model into stages. A Sequential model also takes the number of each layer's stage."""
        given = assignments.from_user(self, pipeline_stage_assignment)
        Layout(self, given)
        extension_of(self).assign(assignments.copied(given))

    def reset_pipeline_stage_assignment(self: Any) -> None:
        """Run without a pipeline from now on."""
        extension_of(self).assign([])

    def print_pipeline_stage_assignment_summary(
        self: Any, line_length: int | None = None, print_fn: Callable[[str], Any] | None = None
    ) -> None:
        """Print a table of the layer calls and their stages."""
        width = line_length or (60 if isinstance(self, keras.Sequential) else 89)
        for line in summary.lines(self, assignments.current(self), width):
            (print_fn or print)(line)

    def _is_pipelined(self: Any) -> bool:
        return bool(assignments.in_force(self))

    @property
    def _pipeline_stage_assignment_valid(self: Any) -> bool:
        """Whether a Sequential model has stages, and the layers that it had when it got them."""
        return self._is_pipelined() and list(map(assignments.subject, assignments.in_force(self))) == self.layers

    def export_for_ipu_serving(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Needs Poplar, so this raises."""
        return serving.export_keras(self, *args, **kwargs)
