"""What Graphcore adds to Keras, which programs import as `keras.ipu`."""
