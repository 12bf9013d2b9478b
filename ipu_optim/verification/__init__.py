"""What `ipu-optim verify` runs: small pipelines on the backend in use, compared with formulas in NumPy."""
