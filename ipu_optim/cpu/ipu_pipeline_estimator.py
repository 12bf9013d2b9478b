"""An estimator whose `model_fn` describes a pipeline."""

from ipu_optim.cpu._estimator import on_demand

__getattr__ = on_demand(__name__, "pipelined", ("IPUPipelineEstimator", "IPUPipelineEstimatorSpec"))
