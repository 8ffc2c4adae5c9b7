"""Convolution by tiles, in Winograd's or Fourier's domain, as a few large matrix products.

Both methods map tiles of the image and the kernel into a domain where convolution is a product,
multiply there, and map back. Only their constant matrices differ. Padding and the overlap of tiles
are folded into those, so nothing is padded or gathered at run time. The outputs of tiles do not
overlap, so the way back is one tile's small matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax._runtime.fusion import materialize
from fewshot_jax.models.convolution.pooling import max_pool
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


def _spread(axis: Axis, forward: np.ndarray) -> np.ndarray:
    """Repeat one tile's matrix along an axis, as (point, tile, pixel)."""
    span = axis.tiles * axis.tile + axis.kernel - 1
    reads = np.zeros((len(forward), axis.tiles, span), forward.dtype)
    for tile in range(axis.tiles):
        reads[:, tile, tile * axis.tile :][:, : axis.points] = forward
    return reads[..., axis.before : axis.before + axis.size]


def _winograd_axis(axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Points spread round the projective line condition the interpolation well.
    angles = np.pi * np.arange(axis.points)[:, None] / axis.points
    x, y = (np.sign(z) * np.abs(z) ** 0.8 for z in np.round([np.sin(angles), np.cos(angles)], 12))

    def evaluate(terms: int) -> np.ndarray:
        return x ** np.arange(terms) * y ** np.arange(terms)[::-1]

    reads = _spread(axis, np.linalg.inv(evaluate(axis.points)).T)
    return reads, evaluate(axis.kernel), evaluate(axis.tile).T


def winograd(height: Axis, width: Axis) -> Transform:
    """Polynomial interpolation at real points: the fewest products for small kernels."""
    rows, row_kernel, rows_back = _winograd_axis(height)
    columns, column_kernel, columns_back = _winograd_axis(width)
    kernel = np.kron(row_kernel, column_kernel).reshape(height.points, width.points, -1)
    rows, columns = rows.swapaxes(0, 1).reshape(-1, height.size), columns.reshape(-1, width.size)
    return Transform(rows, columns, kernel, columns_back, rows_back)


def _fourier_axis(axis: Axis, frequencies: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    turns = np.outer(np.arange(frequencies), np.arange(axis.points)) / axis.points
    wave = np.exp(2j * np.pi * turns)
    return _spread(axis, wave.conj()), wave[:, : axis.kernel], wave[:, : axis.tile] / axis.points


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
    columns_back = _parts(np.einsum("g,bx->xbg", gauss_back, columns_back), 0)
    return Transform(
        rows=_parts(rows.swapaxes(0, 1), 2).reshape(-1, height.size),
        columns=np.einsum("gp,pbtqx->bgtqx", gauss_image, columns).reshape(-1, 2 * width.size),
        kernel=np.einsum("gp,pabij->abgij", gauss_kernel, kernel).reshape(
            len(row_kernel), 3 * width.points, -1
        ),
        columns_back=columns_back.reshape(2 * width.tile, -1),
        rows_back=_parts(rows_back.conj(), 1).reshape(-1, height.tile).T,
    )


Method = Callable[[Axis, Axis], Transform]


def transformed(
    images: Array, kernel: Array, pool: bool, method: Method, height: Axis, width: Axis
) -> Array:
    """Stride-1 convolution in the domain of `method`, where it is one product a point.

    A kernel with three axes is in that domain already. With `pool`, a 2x2 max-pool follows.
    """
    if pool and any(axis.tiles > 1 and axis.tile % 2 for axis in (height, width)):
        # A window would lie across two tiles.
        return max_pool(transformed(images, kernel, False, method, height, width))
    transform = method(height, width)
    *_, batch, channels = images.shape
    features = kernel.shape[-1]
    row_points, column_points, taps = transform.kernel.shape

    x = mix(transform.rows, materialize(images).reshape(height.size, -1))
    x = mix(transform.columns, x.reshape(height.tiles * row_points, -1, batch * channels))
    if kernel.ndim == 3:
        bands, w = 1, kernel
        x = x.reshape(height.tiles, len(kernel), -1).swapaxes(0, 1)
    else:
        # Repeating the kernel for each row of tiles is cheaper than transposing many images.
        bands, w = height.tiles, mix(transform.kernel.reshape(-1, taps), kernel.reshape(taps, -1))
        w = materialize(jnp.tile(w, (bands, 1))).reshape(-1, channels, features)
    y = product(x.reshape(len(w), -1, channels), w, x.dtype)
    y = mix(transform.columns_back, y.reshape(bands * row_points, column_points, -1))
    y = mix(transform.rows_back, y.reshape(bands, transform.rows_back.shape[1], -1))
    y = y.reshape(bands * height.tile, width.tile, -1, features)
    # Pooling first leaves a quarter of the numbers to put in the order of their pixels.
    y, shrink = (max_pool(y), 2) if pool else (materialize(y), 1)
    y = y.reshape(
        bands, height.tile // shrink, width.tile // shrink, -1, width.tiles, batch * features
    )
    y = materialize(materialize(y).transpose(0, 3, 1, 4, 2, 5))
    y = y.reshape(-1, width.tiles * width.tile // shrink, batch, features)
    return materialize(y[: height.outputs // shrink, : width.outputs // shrink])
