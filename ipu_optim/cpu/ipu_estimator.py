"""`IPUEstimator`."""
