"""`IPUPipelineEstimator`."""
