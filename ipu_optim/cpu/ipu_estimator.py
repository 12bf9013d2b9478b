"""An estimator whose `model_fn` is the body of a loop on the device."""

from ipu_optim.cpu._estimator import on_demand

__getattr__ = on_demand(__name__, "looped", ("IPUEstimator", "IPUEstimatorSpec"))
