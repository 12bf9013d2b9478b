"""One update: average over replicas, unscale, check, clip, update, count. `step.py` has the order."""
