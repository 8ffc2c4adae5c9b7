"""Convolution by tiles, in Winograd's or Fourier's domain, as a few large matrix products.

Both methods map tiles of the image and the kernel into a domain where convolution is a product,
multiply there, and map back. Only their constant matrices differ. Padding and the overlap of tiles
are folded into those, so nothing is padded or gathered at run time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax._runtime.fusion import materialize
from fewshot_jax.models.convolution.products import mix, product

# Rounding error grows fast with Winograd's points: ten keep it near 1e-5 of the output's scale.
MAX_WINOGRAD_POINTS = 10


class Axis(NamedTuple):
    """One spatial axis of a stride-1 convolution, cut into tiles of `tile` outputs."""

    size: int
    kernel: int
    before: int
    after: int
    tile: int

    @property
    def outputs(self) -> int:
        return self.size + self.before + self.after - self.kernel + 1

    @property
    def tiles(self) -> int:
        return -(-self.outputs // self.tile)

    @property
    def points(self) -> int:
        return self.tile + self.kernel - 1


class Transform(NamedTuple):
    """Matrices for the rows, then the columns, of the image; the kernel's; and the way back."""

    rows: np.ndarray
    columns: np.ndarray
    kernel: np.ndarray  # (row points, column points, kernel height * kernel width)
    columns_back: np.ndarray
    rows_back: np.ndarray


def _spread(axis: Axis, forward: np.ndarray, back: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeat one tile's matrices along an axis. Both come back as (point, tile, pixel)."""
    span = axis.tiles * axis.tile
    reads = np.zeros((len(forward), axis.tiles, span + axis.kernel - 1), forward.dtype)
    writes = np.zeros((len(back), axis.tiles, span), back.dtype)
    for tile in range(axis.tiles):
        start = tile * axis.tile
        reads[:, tile, start : start + axis.points] = forward
        writes[:, tile, start : start + axis.tile] = back
    return reads[..., axis.before : axis.before + axis.size], writes[..., : axis.outputs]


def _winograd_axis(axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Points spread round the projective line condition the interpolation well.
    angles = np.pi * np.arange(axis.points)[:, None] / axis.points
    x, y = (np.sign(z) * np.abs(z) ** 0.8 for z in np.round([np.sin(angles), np.cos(angles)], 12))

    def evaluate(terms: int) -> np.ndarray:
        return x ** np.arange(terms) * y ** np.arange(terms)[::-1]

    reads, writes = _spread(axis, np.linalg.inv(evaluate(axis.points)).T, evaluate(axis.tile))
    return reads.reshape(-1, axis.size), evaluate(axis.kernel), writes.reshape(-1, axis.outputs).T


def winograd(height: Axis, width: Axis) -> Transform:
    """Polynomial interpolation at real points: the fewest products for small kernels."""
    rows, row_kernel, rows_back = _winograd_axis(height)
    columns, column_kernel, columns_back = _winograd_axis(width)
    kernel = np.kron(row_kernel, column_kernel).reshape(height.points, width.points, -1)
    return Transform(rows, columns, kernel, columns_back, rows_back)


def _fourier_axis(axis: Axis, frequencies: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    turns = np.outer(np.arange(frequencies), np.arange(axis.points)) / axis.points
    wave = np.exp(2j * np.pi * turns)
    reads, writes = _spread(axis, wave.conj(), wave[:, : axis.tile] / axis.points)
    return reads, wave[:, : axis.kernel], writes


def _parts(z: np.ndarray, axis: int) -> np.ndarray:
    return np.stack([z.real, z.imag], axis)


def fourier(height: Axis, width: Axis) -> Transform:
    """The discrete Fourier transform in real arithmetic: accurate for any kernel and tile."""
    rows, row_kernel, rows_back = _fourier_axis(height, height.points // 2 + 1)
    columns, column_kernel, columns_back = _fourier_axis(width, width.points)
    # A real image's spectrum is symmetric: half is computed, and counts twice where it has a twin.
    rows_back[1 : (height.points + 1) // 2] *= 2

    # Gauss: (a + bi)(c + di) from the three real products (a + b)c, a(d - c) and b(c + d).
    gauss_image = np.array([[1, 1], [1, 0], [0, 1]])
    gauss_kernel = np.array([[1, 0], [-1, 1], [1, 1]])
    gauss_back = np.array([1 + 1j, 1j, -1])
    columns = _parts(np.stack([columns, 1j * columns], 2), 0)  # (out part, point, tile, in part, x)
    kernel = _parts(np.einsum("ai,bj->abij", row_kernel, column_kernel), 0)
    columns_back = _parts(np.einsum("g,btx->xbgt", gauss_back, columns_back), 0)
    return Transform(
        rows=_parts(rows, 2).reshape(-1, height.size),
        columns=np.einsum("gp,pbtqx->bgtqx", gauss_image, columns).reshape(-1, 2 * width.size),
        kernel=np.einsum("gp,pabij->abgij", gauss_kernel, kernel).reshape(
            len(row_kernel), 3 * width.points, -1
        ),
        columns_back=columns_back.reshape(2 * width.outputs, -1),
        rows_back=_parts(rows_back.conj(), 2).reshape(-1, height.outputs).T,
    )


Method = Callable[[Axis, Axis], Transform]


def transformed(images: Array, kernel: Array, method: Method, height: Axis, width: Axis) -> Array:
    """Stride-1 convolution in the domain of `method`, where it is one product a point.

    A kernel with three axes is in that domain already.
    """
    transform = method(height, width)
    *_, batch, channels = images.shape
    features = kernel.shape[-1]
    row_points, column_points, taps = transform.kernel.shape
    groups = row_points * height.tiles

    x = mix(transform.rows, materialize(images).reshape(height.size, -1))
    x = mix(transform.columns, x.reshape(groups, -1, batch * channels))
    if kernel.ndim == 3:
        x = x.reshape(row_points, height.tiles, column_points, -1).swapaxes(1, 2)
        y = product(x.reshape(len(kernel), -1, channels), kernel, x.dtype)
        y = y.reshape(row_points, column_points, height.tiles, -1).swapaxes(1, 2)
    else:
        w = mix(transform.kernel.reshape(-1, taps), kernel.reshape(taps, -1))
        # Repeating the kernel for each row of tiles is cheaper than transposing many images.
        w = jnp.repeat(w.reshape(row_points, 1, -1), height.tiles, axis=1)
        w = materialize(w.reshape(groups * column_points, channels, features))
        y = product(x.reshape(len(w), -1, channels), w, x.dtype)
    y = mix(transform.columns_back, y.reshape(groups, -1, batch * features))
    y = mix(transform.rows_back, y.reshape(transform.rows_back.shape[1], -1))
    return materialize(y.reshape(height.outputs, width.outputs, batch, features))
