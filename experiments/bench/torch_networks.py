"""The library's encoders, augmentation and Muon in PyTorch, as a careful user would write them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewshot_jax.data.settings import Augmentation
from fewshot_jax.models.settings import Architecture

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")  # As JAX's default on a GPU.
torch.set_flush_denormal(True)  # As XLA does on a CPU.


class _Flatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)  # Free in channels-last.


def encoder(spec: Architecture, side: int, inference: bool = False) -> nn.Module:
    """For inference, batch norm is folded into the layer before it."""
    norm = spec.batch_norm and not inference
    layers: list[nn.Module] = []
    inputs = 1
    for channels, kernel, stride, pool in spec.convolutions:
        padding = kernel // 2 if spec.padding == "same" else 0
        layers.append(nn.Conv2d(inputs, channels, kernel, stride, padding, bias=not norm))
        layers += [nn.MaxPool2d(2)] * pool + [nn.BatchNorm2d(channels)] * norm + [nn.ReLU(True)]
        inputs, side = channels, ((side + 2 * padding - kernel) // stride + 1) // (1 + pool)
    layers += [_Flatten(), nn.Dropout(spec.dropout), nn.Linear(inputs * side**2, spec.features)]
    layers += [nn.Sigmoid()] * (spec.output == "sigmoid")
    layers += [nn.BatchNorm1d(spec.features)] * (spec.output == "norm" and norm)
    return nn.Sequential(*layers).to(DEVICE, memory_format=torch.channels_last).train(not inference)


def as_input(images: Tensor) -> Tensor:
    """uint8 (n, h, w, 1) to channels-last floats."""
    return (
        images.to(DEVICE).permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.channels_last)
        / 255
    )


def augment(spec: Augmentation, x: Tensor) -> Tensor:
    draw = torch.rand(7, len(x), device=x.device) * 2 - 1
    angle, shear, zoom = (
        draw[0] * math.radians(spec.rotation),
        draw[1:3] * spec.shear,
        1 + draw[3:5] * spec.zoom,
    )
    cos, sin, shift = angle.cos(), angle.sin(), 2 * spec.shift * draw[5:7]
    rows = [(cos - sin * shear[1]) / zoom[0], (cos * shear[0] - sin) / zoom[0], shift[0]]
    columns = [(sin + cos * shear[1]) / zoom[1], (sin * shear[0] + cos) / zoom[1], shift[1]]
    grid = F.affine_grid(torch.stack(rows + columns, 1).view(-1, 2, 3), list(x.shape), False)
    field = (torch.rand(len(x), 2, 4, 4, device=x.device) * 2 - 1) * 2 * spec.elastic
    grid += F.interpolate(field, x.shape[2:], mode="bilinear").permute(0, 2, 3, 1)
    return F.grid_sample(x, grid, align_corners=False).to(memory_format=torch.channels_last)


class Muon(torch.optim.Optimizer):
    """PyTorch's own takes no convolution kernels."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for weight in self.param_groups[0]["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            x = weight.grad.lerp(velocity.lerp_(weight.grad, 0.1), 0.9).flatten(1)
            tall = x.shape[0] > x.shape[1]
            x = (x.T if tall else x) / (x.norm() + 1e-8)
            gram = x @ x.T
            total = identity = torch.eye(len(x), dtype=x.dtype, device=x.device)
            for _ in range(5):  # On the Gram matrix, as ours does.
                factor = torch.addmm(3.4445 * identity - 4.775 * gram, gram, gram, alpha=2.0315)
                total, gram = total @ factor, factor @ gram @ factor
            x = total @ x
            weight.mul_(0.9999).add_((x.T if tall else x).reshape(weight.shape), alpha=-1e-3)
