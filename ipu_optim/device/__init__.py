"""Facts about an IPU and its compiler, with no TensorFlow. Whoever needs one of the device's rules asks here.

Each rule names the file of Graphcore's Poplar plugin that it comes from.
"""
