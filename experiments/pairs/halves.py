"""The left and right halves of MNIST digits: the sum of 50 correlations on the test set."""

import time
from functools import cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from experiments.lab import Lab, Outputs, Record, mean_over_seeds
from fewshot_jax import MaximalCorrelation, losses, optim, train
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from fewshot_jax.models import FastDense
from fewshot_jax.reporting.tables import Table

COMPONENTS = 50
_SHIFT = 2


def digits(split: str) -> np.ndarray:
    return np.asarray(open_source("mnist").load(split, Preprocessing()).images)[..., 0]


def halves(images: Any) -> tuple[Any, Any]:
    """Flat, with the right one mirrored."""
    left, right = images[:, :, :14], images[:, :, :13:-1]
    return left.reshape(len(images), -1), right.reshape(len(images), -1)


class Tower(nn.Module):
    hidden: tuple[int, ...]
    features: int

    @nn.compact
    def __call__(self, pixels: Array, levels: Array | None) -> Array:
        x = pixels / np.float32(255)
        if levels is not None:
            counts = jax.vmap(partial(jnp.bincount, length=256))(levels.astype(jnp.int32))
            x = jnp.concatenate([x, jnp.log1p(counts[:, 1:].astype(jnp.float32))], 1)
        for width in self.hidden:
            x = nn.relu(nn.BatchNorm(momentum=0.9)(FastDense(width, use_bias=False)(x)))
        return nn.BatchNorm(momentum=0.9)(FastDense(self.features, use_bias=False)(x))


class Halves(nn.Module):
    """One tower for both halves. With `levels`, it also counts each grey level in its half."""

    hidden: tuple[int, ...]
    features: int
    levels: bool

    @nn.compact
    def __call__(self, images: Any) -> tuple[Array, Array]:
        images, mixed = images if isinstance(images, tuple) else (images, images)
        tower = Tower(self.hidden, self.features)
        left, right = (
            tower(pixels, levels if self.levels else None)
            for pixels, levels in zip(halves(images), halves(mixed), strict=True)
        )
        return left, right


def jitter(key: Array, images: Array) -> tuple[Array, Array]:
    """Whole-pixel shifts, which keep the grey levels; and a copy with some rows mirrored.

    Counting levels in that copy stops the network from knowing a digit by its counts.
    """
    draws = jax.random.uniform(key, (32,))
    corner = ((draws[:2] + draws[2:4]) * (_SHIFT + 0.5)).astype(int)
    padded = jnp.pad(images[0], _SHIFT)
    moved = jax.lax.dynamic_slice(padded, corner, (28, 28))
    return moved[None], jnp.where(draws[4:, None] < 0.5, moved, moved[:, ::-1])[None]


def whitened_hscore(features: tuple[Array, Array]) -> Array:
    """Whitening first leaves the optimiser only the correlations to raise, and no scales."""
    both = jnp.concatenate([each - each.mean(0) for each in features])
    identity = jnp.eye(both.shape[1])
    root = jnp.linalg.cholesky(both.T @ both / len(both) + 1e-4 * identity)
    white = both @ jax.scipy.linalg.solve_triangular(root, identity, lower=True).T
    return -losses.hscore(*jnp.split(white, 2), ddof=0)


def _learn(images: np.ndarray, network: Halves, steps: int, seed: int) -> Any:
    optimizer = optim.muon(optim.warmup_and_decay(6e-3, steps, 0.05), weight_decay=0.1)
    options: Any = {"batch_size": 1024, "optimizer": optimizer, "augment": jitter, "seed": seed}
    return train(network, whitened_hscore, images, steps=steps, **options).embed


def total(embed: Any, training: np.ndarray, test: np.ndarray, **options: Any) -> float:
    """The projections are fitted on the training set, where the components are uncorrelated."""
    return MaximalCorrelation(COMPONENTS, **options).fit(*embed(training)).score(*embed(test))


_HIDDEN = (256, 256, 256)
# By name: the title, and the network with its steps. Without one, the estimator's settings.
_ROWS: dict[str, tuple[str, Any, int]] = {
    "linear": ("`MaximalCorrelation(50)`", (), 0),
    "estimator": ("`MaximalCorrelation(50, hidden_layer_sizes=(512, 256))`", (512, 256), 0),
    "pixels": ("`train`, on the pixels", Halves(_HIDDEN, 96, False), 1500),
    "levels": (
        "`train`, on the pixels and the counts of grey levels",
        Halves(_HIDDEN, 96, True),
        3500,
    ),
}


def measure(name: str, seed: int, smoke: bool) -> Record:
    _, network, steps = _ROWS[name]
    training, test = digits("train")[: 2000 if smoke else None], digits("test")
    began = time.monotonic()
    if steps:
        embed = _learn(training, network, 4 if smoke else steps, seed)
        found = total(embed, training, test, shrinkage=0)
    else:
        options = {"hidden_layer_sizes": network, "random_state": seed}
        found = total(halves, training, test, **options, **({"max_steps": 4} if smoke else {}))
    return {"total": found, "seconds": time.monotonic() - began}


@cache
def _toy_total(name: str) -> list[float]:
    """The row's method with a tiny network, on halves that mirror each other under noise."""
    _, network, steps = _ROWS[name]
    rng = np.random.default_rng(0)
    images = rng.integers(0, 100, (300, 28, 28), np.uint8)
    images += images[:, :, ::-1] // 2
    if steps:
        embed = _learn(images, network.clone(hidden=(8,), features=4), 4, 0)
        pair, sides = MaximalCorrelation(2, shrinkage=0), embed(images)
    else:
        pair = MaximalCorrelation(2, hidden_layer_sizes=(8,) if network else (), max_steps=4)
        sides = halves(images)
    return [pair.fit(*sides).score(*sides)]


def build(lab: Lab) -> Outputs:
    rows = []
    for name, (title, network, steps) in _ROWS.items():
        runs = lab.repeated(
            f"halves-{name}",
            1 if name == "linear" else 3,
            [str(network), steps],
            partial(measure, name, smoke=lab.smoke),
            partial(_toy_total, name),
        )
        rows.append([title, mean_over_seeds(runs, "total", 2), str(len(runs))])
    return {"halves": Table("", ["method", "sum of 50 test correlations", "seeds"], rows)}
