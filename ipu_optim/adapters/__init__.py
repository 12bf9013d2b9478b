"""The step behind the optimizer interfaces of TensorFlow and Keras."""
