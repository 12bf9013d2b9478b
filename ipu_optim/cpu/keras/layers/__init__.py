"""Graphcore's layers that show the gradients of activations to an optimizer."""

from ipu_optim.cpu.keras.layers.capture_upstream_gradients import CaptureActivationGradients, CaptureUpstreamGradients
