"""What an estimator is told about the IPUs."""

from ipu_optim.cpu._estimator import on_demand

__getattr__ = on_demand(__name__, "run_config", ("IPURunConfig", "RunConfig"))
