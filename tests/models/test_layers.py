"""The fast layers against Flax's plain ones."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fewshot_jax import recipes
from fewshot_jax.models import Encoder, FastConv, FastDense, convolution, modes
from fewshot_jax.models.convolution import transforms
from fewshot_jax.models.heads import init_pair_head
from fewshot_jax.models.layers import BatchNorm, dropout
from fewshot_jax.models.modes import TrainingRows

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def value_and_gradients(function):
    def both(*arguments):
        y, back = jax.vjp(function, *arguments)
        return y, back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return both


def assert_close(found, expected, tolerance=3e-4):
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert got.shape == want.shape
        assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def pair(pool, *arguments, **options):
    plain = nn.Conv(*arguments, bias_init=nn.initializers.ones, **options)

    def plain_apply(params, x):
        y = plain.apply(params, x)
        return nn.max_pool(y, (2, 2), (2, 2)) if pool else y

    fast = FastConv(*arguments, pool=pool, **options)
    return plain, value_and_gradients(plain_apply), value_and_gradients(fast.apply)


@given(
    st.tuples(
        st.sampled_from([1, 7, 33]),
        st.integers(9, 21),
        st.integers(9, 21),
        st.sampled_from([1, 3, 24]),
    ),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.sampled_from([1, 1, 2, (1, 2)]),
    st.sampled_from(["SAME", "VALID", 1, [(0, 2), (1, 0)]]),
    st.booleans(),
)
@example((33, 13, 17, 24), (3, 3), 1, "SAME", True)
@example((7, 12, 9, 24), (3, 2), (2, 1), "SAME", True)
@example((16, 19, 22, 24), (7, 7), 1, "VALID", False)
def test_convolution(shape, kernel, strides, padding, pool):
    plain, expected, found = pair(pool, 20, kernel, strides=strides, padding=padding)
    x = normal(*shape)
    params = plain.init(KEY, x)
    assert_close(jax.jit(found)(params, x), jax.jit(expected)(params, x))


@pytest.mark.parametrize("method", [transforms.winograd, transforms.fourier])
@given(st.integers(5, 12), st.integers(2, 4), st.integers(1, 7), st.integers(0, 2), st.booleans())
def test_each_transform_with_any_tiling(method, size, taps, tile, pad, pool):
    axes = transforms.Axis(size, taps, pad, 1, tile), transforms.Axis(7, 3, 0, pad, 3 + pad)
    x, kernel = normal(size, 7, 2, 3), normal(taps, 3, 3, 4)

    def plain(x, kernel):
        layouts = ("HWNC", "HWIO", "HWNC")
        y = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), [(pad, 1), (0, pad)], dimension_numbers=layouts
        )
        return nn.max_pool(y, (2, 2, 1), (2, 2, 1)) if pool else y

    found = value_and_gradients(lambda x, w: transforms.transformed(x, w, pool, method, *axes))
    assert_close(jax.jit(found)(x, kernel), jax.jit(value_and_gradients(plain))(x, kernel))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("shape", [(1, 8, 8, 24), (3, 7, 13, 5), (40, 8, 16, 5)])
def test_a_kernel_transformed_beforehand_gives_the_same_outputs(shape, padding):
    x, plain = normal(*shape), nn.Conv(6, (3, 3), padding=padding, use_bias=False)
    variables = plain.init(KEY, x)
    ready = {"kernel": convolution.winograd_kernels(np.asarray(variables["params"]["kernel"]))}
    unused = jax.tree.map(np.zeros_like, variables)
    found = FastConv(6, (3, 3), padding=padding, use_bias=False).apply(unused | {"ready": ready}, x)
    assert_close(found, plain.apply(variables, x))
    assert convolution.winograd_kernels(normal(3, 3)) is None  # a dense layer's


@pytest.mark.parametrize("channels", [1, 8])
def test_pooling_breaks_ties_as_flax_does(channels):
    _, expected, found = pair(True, 2, (1, 1))
    x = np.random.default_rng(0).integers(0, 2, (3, 7, 9, channels)).astype(np.float32)
    params = {
        "params": {
            "kernel": np.ones((1, 1, channels, 2), np.float32),
            "bias": np.zeros(2, np.float32),
        }
    }
    assert_close(found(params, x), expected(params, x), 1e-6)


@pytest.mark.parametrize("mapping", [jax.vmap, jax.pmap])
@pytest.mark.parametrize("channels", [1, 24])
def test_under_vmap_and_pmap(mapping, channels):
    plain, expected, found = pair(True, 24, (3, 3))
    x = normal(2, 16, 11, 13, channels)
    params = plain.init(KEY, x[0])
    assert_close(
        mapping(found, in_axes=(None, 0))(params, x), jax.vmap(expected, (None, 0))(params, x)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2)])
def test_dense(dtype, tolerance):
    x = normal(3, 5, 17)
    params = nn.Dense(6).init(KEY, x)
    found = value_and_gradients(FastDense(6, dtype=dtype).apply)(params, x)
    assert_close(found, value_and_gradients(nn.Dense(6).apply)(params, x), tolerance)


def test_batch_norm_leaves_padding_out():
    x, plain = normal(3, 3, 6, 4) + 2, nn.BatchNorm(False, momentum=0.9)
    variables = plain.init(KEY, x)
    rows = TrainingRows(None, np.array([1.0, 1, 1, 1, 0, 0]))
    y, stats = BatchNorm().apply(variables, x, rows, mutable="batch_stats")
    assert_close((y[:, :, :4], stats), plain.apply(variables, x[:, :, :4], mutable="batch_stats"))


def test_dropout_drops_its_share_and_keeps_the_mean():
    y = dropout(jnp.ones((50, 1001)), 0.25, TrainingRows(np.arange(50), None))
    assert_allclose([np.mean(y == 0), y.mean()], [0.25, 1], atol=0.01)


def count(recipe):
    size = recipe.preprocessing.size
    shapes = jax.eval_shape(
        Encoder(recipe.architecture).init, KEY, np.zeros((1, size, size, 1), "f")
    )
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def test_the_reference_networks_have_their_published_sizes():
    assert count(recipes.MCR["paper"]) == 1_198_592
    head = sum(
        leaf.size
        for leaf in init_pair_head("l1", KEY, recipes.SIAMESE["koch"].architecture).values()
    )
    assert count(recipes.SIAMESE["koch"]) + head == 38_951_745


@pytest.mark.parametrize(
    ("shape", "options", "by_products"),
    [
        ((33, 9, 11, 8), {}, True),
        ((2, 3, 9, 11, 3), {"strides": 2, "padding": "CIRCULAR"}, True),
        ((5, 9, 11, 8), {"padding": [(0, 2), (1, 0)], "dtype": jnp.bfloat16}, True),
        ((5, 9, 11, 8), {"feature_group_count": 2}, False),
        ((5, 9, 11, 8), {"kernel_dilation": 2}, False),
        ((5, 9, 11, 8), {"precision": "highest"}, False),
        ((5, 9, 8), {"kernel_size": (3,)}, False),
    ],
)
def test_a_stock_convolution_takes_the_fast_path_where_it_can(shape, options, by_products):
    x, plain = normal(*shape), nn.Conv(6, **{"kernel_size": (3, 3)} | options)
    params = plain.init(KEY, x)
    ours = jax.jit(value_and_gradients(lambda params, x: modes.infer(plain, params, x)))
    assert ("stablehlo.convolution" not in ours.lower(params, x).as_text()) == by_products
    both = ours(params, x), jax.jit(value_and_gradients(plain.apply))(params, x)
    assert_close(*jax.tree.map(np.float32, both), 5e-2 if "dtype" in options else 3e-4)
