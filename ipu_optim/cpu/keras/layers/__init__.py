"""`keras.ipu.layers`."""
