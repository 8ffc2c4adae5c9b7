"""The one place that picks how to convolve: on a CPU, always as matrix products.

There, images are (height, width, batch, channels). With the pixels outermost, a spatial transform
is one wide matrix product and needs no transposition.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from fewshot_jax._runtime import backend
from fewshot_jax._runtime.fusion import materialize
from fewshot_jax.models.convolution import transforms
from fewshot_jax.models.convolution.pooling import max_pool, max_pool_batch_first
from fewshot_jax.models.convolution.products import Padding, Pair, product, shifted, unfolded
from fewshot_jax.models.convolution.transforms import Axis, Method, transformed

Layout = Literal["NHWC", "HWNC"]
Ready = dict[int, Any]  # by the side of a tile: a kernel as (points, channels, features)
_MAX_UNFOLDED_CHANNELS = 4
# Below this many outputs a channel, transforming the kernel costs more than it saves.
_MIN_TRANSFORMED_OUTPUTS = 512
# Multiply-adds that a CPU does in the time it takes to write one number and read it again.
_MEMORY_COST = 40
# Large tiles need fewer products. On a few images, reading the larger kernel costs more than that.
_READY_TILES = 4, 8
_BATCH_FIRST = jax.lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
_MESH: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


@contextlib.contextmanager
def batch_split_over(mesh: Mesh) -> Iterator[None]:
    """Say that the compiler will split the batch of what is traced here over these devices."""
    token = _MESH.set(mesh)
    try:
        yield
    finally:
        _MESH.reset(token)


def _on_each_device(layer: Callable[[Array], Array], images: Array, batch_axis: int = 0) -> Array:
    """The compiler cannot follow the batch through our reshapes, so we split it ourselves."""
    mesh, count = _MESH.get(), images.shape[batch_axis]
    if mesh is None or mesh.size == 1:
        return layer(images)
    padding = [(0, -count % mesh.size if axis == batch_axis else 0) for axis in range(4)]
    split = PartitionSpec(*[None] * batch_axis, mesh.axis_names)
    each = jax.shard_map(layer, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    return jax.lax.slice_in_dim(each(jnp.pad(images, padding)), 0, count, axis=batch_axis)


def fastest_layout(batch: Any) -> Layout:
    """For a stack of convolutions. An exported model's batch is a symbol, and runs anywhere."""
    return "HWNC" if backend.is_cpu() and isinstance(batch, int) else "NHWC"


def convolve(
    images: Array,
    kernel: Array,
    strides: Pair,
    padding: Any,
    layout: Layout,
    pool: bool = False,
    dtype: DTypeLike = jnp.float32,
    ready: Ready | None = None,
) -> Array:
    """Convolve, then max-pool 2x2 if `pool`, by the fastest method for this shape and platform.

    A CPU multiplies in float32 whatever the `dtype`: there, converting costs more than it saves.
    `ready` is `winograd_kernels(kernel)`, where the kernel no longer changes.
    """
    if isinstance(padding, str):
        sides = images.shape[layout.index("H") :][:2]
        padding = jax.lax.padtype_to_pads(sides, kernel.shape[:2], strides, padding)
    (top, bottom), (left, right) = [(padding,) * 2] * 2 if isinstance(padding, int) else padding
    padding = (int(top), int(bottom)), (int(left), int(right))
    if fastest_layout(images.shape[layout.index("N")]) == "NHWC":
        operands = images.astype(dtype), kernel.astype(dtype)
        names = layout, "HWIO", layout
        outputs = jax.lax.conv_general_dilated(*operands, strides, padding, dimension_numbers=names)
        window = [1 + (axis in "HW") for axis in layout]
        if pool:
            return jax.lax.reduce_window(outputs, -np.inf, jax.lax.max, window, window, "VALID")
        return outputs

    def layer(images: Array) -> Array:
        x = images if layout == "HWNC" else materialize(images).transpose(1, 2, 0, 3)
        y = _by_products(x, kernel.astype(jnp.float32), strides, padding, pool, ready)
        return y if layout == "HWNC" else materialize(y.transpose(2, 0, 1, 3))

    return _on_each_device(layer, images.astype(jnp.float32), layout.index("N"))


def with_fast_layers(function: Callable[[], Any]) -> Any:
    """Call `function`, with our methods for XLA's convolutions, dense layers and pools on a CPU.

    They are replaced in the traced program, so any layer or transform may have made them.
    """
    if not backend.is_cpu():
        return function()
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    outputs = jaxpr_as_fun(rewritten(program, _replacement))()
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def rewritten(program: Any, replacement: Callable[[Any], Callable[..., Array] | None]) -> Any:
    """A traced program, with the functions that `replacement` gives in place of its operations."""
    equations = []
    for equation in program.eqns:
        if other := replacement(equation):
            [call] = jax.make_jaxpr(jax.jit(other))(*(x.aval for x in equation.invars)).eqns
            equation = call.replace(invars=equation.invars, outvars=equation.outvars)
        elif "jaxpr" in equation.params and "mesh" not in equation.params:  # jit, remat or scan
            inner = rewritten(equation.params["jaxpr"], replacement)
            equation = equation.replace(params=equation.params | {"jaxpr": inner})
        equations.append(equation)
    return program.replace(eqns=equations)


def _replacement(equation: Any) -> Callable[..., Array] | None:
    """Our function for this operation, if we have one."""
    name, options = equation.primitive.name, equation.params
    if name not in ("reduce_window_max", "conv_general_dilated", "dot_general"):
        return None
    operand, result = equation.invars[0].aval, equation.outvars[0].aval
    if not operand.shape or fastest_layout(operand.shape[0]) == "NHWC":
        return None
    if name == "dot_general":
        plain = (
            options["dimension_numbers"] == (((1,), (0,)), ((), ()))
            and options["precision"] is None
            and all(x.aval.ndim == 2 and x.aval.dtype == jnp.float32 for x in equation.invars)
            and result.dtype == jnp.float32
        )
        return functools.partial(product, dtype=jnp.float32) if plain else None
    if name == "reduce_window_max":
        plain = (
            options["window_dimensions"] == options["window_strides"] == (1, 2, 2, 1)
            and options["base_dilation"] == options["window_dilation"] == (1, 1, 1, 1)
            and not np.any(options["padding"])
        )
        return functools.partial(_on_each_device, max_pool_batch_first) if plain else None
    plain = (
        options["dimension_numbers"] == _BATCH_FIRST
        and options["lhs_dilation"] == options["rhs_dilation"] == (1, 1)
        and options["feature_group_count"] == options["batch_group_count"] == 1
        and options["precision"] is None
        and np.min(options["padding"]) >= 0
        and operand.dtype in (jnp.float32, jnp.bfloat16)
    )

    def by_products(images: Array, kernel: Array) -> Array:
        strides, padding = options["window_strides"], options["padding"]
        return convolve(images, kernel, strides, padding, "NHWC").astype(result.dtype)

    return by_products if plain else None


def _by_products(
    images: Array, kernel: Array, strides: Pair, padding: Padding, pool: bool, ready: Ready | None
) -> Array:
    if images.shape[-1] <= _MAX_UNFOLDED_CHANNELS:
        return unfolded(images, kernel, strides, padding, pool)
    if strides == (1, 1) and ready:

        def axes(tile: int) -> list[Axis]:
            return [Axis(images.shape[i], 3, *padding[i], tile) for i in range(2)]

        def cost(tile: int) -> int:
            height, width = axes(tile)
            return len(ready[tile]) * (height.tiles * width.tiles * images.shape[2] + _MEMORY_COST)

        tile = min(ready, key=cost)
        return transformed(images, ready[tile], pool, transforms.winograd, *axes(tile))
    if strides == (1, 1) and (plan := _plan(images.shape, kernel.shape, padding)):
        return transformed(images, kernel, pool, *plan)
    outputs = shifted(images, kernel, strides, padding)
    return max_pool(outputs) if pool else outputs


def winograd_kernels(kernel: np.ndarray) -> Ready | None:
    """A 3x3 kernel in Winograd's domain; None for others."""
    if kernel.shape[:-2] != (3, 3) or kernel.shape[2] <= _MAX_UNFOLDED_CHANNELS:
        return None

    def for_tiles_of(side: int) -> np.ndarray:
        axis = Axis(side, 3, 1, 1, side)
        matrix = transforms.winograd(axis, axis).kernel.reshape(-1, 9).astype(np.float32)
        return (matrix @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])

    return {side: for_tiles_of(side) for side in _READY_TILES}


@functools.cache
def _plan(
    shape: tuple[int, ...], kernel_shape: tuple[int, ...], padding: Padding
) -> tuple[Method, Axis, Axis] | None:
    """The cheapest method and tiling by a count of work, or None where direct is cheaper."""
    *_, batch, channels = shape
    features = kernel_shape[-1]
    whole = [Axis(shape[i], kernel_shape[i], *padding[i], tile=1) for i in range(2)]
    outputs = whole[0].outputs * whole[1].outputs * batch
    taps = kernel_shape[0] * kernel_shape[1]
    if outputs < _MIN_TRANSFORMED_OUTPUTS or taps == 1:
        return None

    def cost(plan: tuple[Method, Axis, Axis]) -> float:
        method, height, width = plan
        products, parts = (1.5, 2) if method is transforms.fourier else (1, 1)
        points = products * height.points * width.points * height.tiles
        spatial = parts * width.size + height.size + 2 * _MEMORY_COST
        per_row = channels * features + (channels + features) * spatial
        return points * (width.tiles * batch * per_row + channels * features * 2 * _MEMORY_COST)

    def tilings(axis: Axis) -> list[Axis]:
        tiles = {-(-axis.outputs // count) for count in range(1, axis.outputs + 1)}
        return [axis._replace(tile=tile) for tile in sorted(tiles)]

    best = min(
        (
            (method, height, width)
            for height in tilings(whole[0])
            for width in tilings(whole[1])
            for method in (transforms.winograd, transforms.fourier)
            if method is transforms.fourier
            or max(height.points, width.points) <= transforms.MAX_WINOGRAD_POINTS
        ),
        key=cost,
    )
    return best if cost(best) < outputs * taps * channels * (features + 2 * _MEMORY_COST) else None
