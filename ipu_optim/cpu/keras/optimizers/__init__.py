"""`keras.ipu.optimizers`."""
