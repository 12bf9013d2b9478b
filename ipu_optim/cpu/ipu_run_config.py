"""What an estimator is told about the IPUs."""
