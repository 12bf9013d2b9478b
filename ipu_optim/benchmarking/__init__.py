"""`ipu-optim bench`, and the measuring and reporting that the project's own benchmarks share with it.

Only `capture`, `feeds` and `variant` import TensorFlow. They run in the process that each variant has to itself.
"""
