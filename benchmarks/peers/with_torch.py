"""PyTorch, eager, with its fused Adam and the data already in tensors."""

from __future__ import annotations

import itertools

import torch
from torch.nn import functional

from benchmarks import workloads
from benchmarks.timing import Contestant

torch.set_flush_denormal(True)  # As TensorFlow and JAX do.


def update(work: workloads.Update) -> Contestant:
    """Hand the fused kernel the factor and the verdict, as `GradScaler` does, which saves two passes."""
    weights = [torch.tensor(weight, requires_grad=True) for weight in work.weights]
    for weight, gradient in zip(weights, work.scaled_gradients):
        weight.grad = torch.tensor(gradient)
    optimizer = torch.optim.Adam(weights, workloads.RATE, eps=work.corrected_epsilon, fused=True)
    scale = torch.tensor(work.loss_scale)

    def run() -> None:
        squares = [torch.dot(flat, flat) for flat in (weight.grad.view(-1) for weight in weights)]
        norm = torch.stack(squares).sum().sqrt() / scale
        optimizer.grad_scale = scale * torch.clamp(norm / work.clip_norm, min=1)
        optimizer.found_inf = (~norm.isfinite()).float()
        optimizer.step()
        scale.fill_(1)  # The kernel leaves the gradients unscaled. Later runs do the same work on those.

    return Contestant(run, lambda: [weight.detach().numpy() for weight in weights])


def training(work: workloads.Training) -> Contestant:
    weights = [torch.tensor(weight.T.copy(), requires_grad=True) for weight in work.weights]
    optimizer = torch.optim.Adam(weights, workloads.RATE, fused=True)
    updates = itertools.count(1)
    features, labels = (torch.tensor(array) for array in work.windows())
    windows = [list(zip(*window)) for window in zip(features, labels.long())]

    def run() -> None:
        for window in windows:
            for x, right in window:
                for kernel, bias in zip(weights[:-2:2], weights[1:-2:2]):
                    x = functional.linear(x, kernel, bias).relu_()
                (functional.cross_entropy(functional.linear(x, *weights[-2:]), right) / work.count).backward()
            optimizer.param_groups[0]["eps"] = work.corrected_epsilon(next(updates))
            optimizer.step()
            optimizer.zero_grad()

    return Contestant(run, lambda: [weight.detach().numpy().T for weight in weights])
