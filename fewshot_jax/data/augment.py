"""Augmentation inside the training step: one resampling does every change at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax.data import noise
from fewshot_jax.data.settings import Augmentation

_ELASTIC_GRID = 4


def all_orientations(images: Array) -> Array:
    """The eight rotations and mirror images of (n, side, side, c), as (n, 8, side, side, c)."""
    both = (images, images.swapaxes(1, 2))
    return jnp.stack(
        [x[:, ::down, ::right] for x in both for down in (1, -1) for right in (1, -1)], 1
    )


def _resample(images: Array, ys: Array, xs: Array) -> Array:
    """Bilinear samples of uint8 images; the border extends outward."""
    batch, side, _, channels = images.shape
    # A pixel's four neighbours packed into one word make one gather do for four.
    padded = jnp.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0))).astype(jnp.uint32)
    corners = [padded[:, y : y + side, x : x + side] for y in (0, 1) for x in (0, 1)]
    packed = corners[0] | corners[1] << 8 | corners[2] << 16 | corners[3] << 24
    ys, xs = jnp.clip(ys, 0, side - 1), jnp.clip(xs, 0, side - 1)
    top, left = ys.astype(jnp.int32), xs.astype(jnp.int32)
    index = (jnp.arange(batch)[:, None, None] * side + top) * side + left
    words = packed.reshape(-1, channels).at[index].get(mode="promise_in_bounds")
    a, b, c, d = (((words >> shift) & 255).astype(jnp.float32) for shift in (0, 8, 16, 24))
    down, right = (ys - top)[..., None], (xs - left)[..., None]
    upper, lower = a + (b - a) * right, c + (d - c) * right
    return upper + (lower - upper) * down


def _affine(spec: Augmentation, draws: Array, side: int) -> tuple[Array, Array]:
    """Matrices (2, 2, n) and shifts (2, n) from (15, n) draws between −1 and 1."""
    amounts = draws[:7] * (jnp.abs(draws[7:14]) <= spec.chance)
    angle = amounts[0] * np.deg2rad(spec.rotation)
    shear, zoom = amounts[1:3] * spec.shear, 1 + amounts[3:5] * spec.zoom
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    rows = jnp.array([cos - sin * shear[1], cos * shear[0] - sin]) / zoom[0]
    columns = jnp.array([sin + cos * shear[1], sin * shear[0] + cos]) / zoom[1]
    if spec.flip:
        columns *= jnp.where(draws[14] < 0, -1, 1)
    return jnp.stack([rows, columns]), amounts[5:7] * spec.shift * side


def _toned(images: Array, amount: float, seeds: Array) -> Array:
    """Raise the black level of half the images, and vary the contrast, a little by channel."""
    count = 2 + images.shape[-1]
    draws = (2 * noise.uniform(seeds, noise.TONE, count) - 1)[:, None, None]
    amounts = amount * (seeds != 0)[:, None, None, None]
    black = 0.6 * amounts * jnp.maximum(draws[..., :1], 0)
    gain = jnp.exp(amounts * (1 + 2 * draws[..., 1:2] + draws[..., 2:] / 2))
    return jnp.clip((images - black) * gain, 0, 1)


def augment(spec: Augmentation, images: Array, seeds: Array, orientations: Array | None) -> Array:
    """Jitter uint8 (n, side, side, c) where the seed is not 0, turn, and scale to [0, 1]."""
    if spec == Augmentation() and orientations is None:
        return images / np.float32(255)
    side = images.shape[1]
    count = 15 + (2 * _ELASTIC_GRID**2 if spec.elastic else 0)
    draws = (2 * noise.uniform(seeds, noise.AUGMENTATION, count).T - 1) * (seeds != 0)
    matrix, shift = _affine(spec, draws[:15], side)
    if orientations is not None:
        matrix *= jnp.where(orientations & jnp.array([[2], [1]]), -1, 1)[:, None]
        matrix = jnp.where(orientations & 4, matrix[::-1], matrix)

    # Both the affine map and the elastic field are smooth: a few basis functions an axis hold them.
    centred = np.arange(side) - (side - 1) / 2
    basis = np.stack([np.ones(side), centred], 1)
    weights = jnp.array([[shift + (side - 1) / 2, matrix[:, 1]], [matrix[:, 0], 0 * shift]])
    if spec.elastic:
        knots = np.linspace(centred[0], centred[-1], _ELASTIC_GRID)
        bumps = np.exp(-2 * ((centred[:, None] - knots) / (knots[1] - knots[0])) ** 2)
        basis = np.concatenate([basis, bumps / bumps.sum(1, keepdims=True)], 1)
        field = draws[15:].reshape(_ELASTIC_GRID, _ELASTIC_GRID, 2, -1) * spec.elastic * side
        weights = jnp.pad(field, ((2, 0), (2, 0), (0, 0), (0, 0))).at[:2, :2].set(weights)
    grid = np.kron(basis, basis).T.astype(np.float32)
    # The barrier keeps the transposition out of the product, where it is slow on a CPU.
    flat = jax.lax.optimization_barrier(weights.reshape(len(grid), -1).T)
    ys, xs = jnp.matmul(flat, grid, precision="highest").reshape(2, -1, side, side)
    moved = _resample(images, ys, xs) / 255
    return _toned(moved, spec.tone, seeds) if spec.tone else moved
