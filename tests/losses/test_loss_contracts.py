"""What every loss promises: finite gradients, JAX's transformations, memory, and clear errors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

from fewshot_jax import losses
from tests import support


def all_pairs_siamese(x, y, axis_name=None):
    everyone = jax.lax.all_gather(x, axis_name, tiled=True) if axis_name else None
    logits = losses.cosine_similarity(x, everyone)
    return losses.all_pairs_siamese_loss(logits, y, axis_name=axis_name)


GLOBAL = {
    "hscore": lambda x, y, **axis: losses.hscore(x, x * x, **axis),
    "nested": lambda x, y, **axis: losses.nested_hscore(x, x * x, center=True, **axis),
    "label": lambda x, y, **axis: losses.label_hscore(x, y, jnp.eye(8, x.shape[1]), **axis),
    "two views": lambda x, y, **axis: losses.two_view_hscore(x, x * x, **axis),
    "multimodal": lambda x, y, **axis: losses.multimodal_hscore([x, x * x, -x], **axis),
    "all contrastive": losses.all_pairs_contrastive_loss,
    "supcon": losses.supervised_contrastive_loss,
    "hard": losses.triplet_loss,
    "semihard": partial(losses.triplet_loss, mining="semihard"),
    "siamese": lambda x, y, **axis: losses.siamese_loss(x[:, 0], y > 0, **axis),
    "contrastive": lambda x, y, **axis: losses.contrastive_loss(x, x[:, ::-1], y > 0, **axis),
    "all siamese": all_pairs_siamese,
    "prototypical": lambda x, y, **axis: losses.prototypical_loss(x, y, x / 2, y, **axis),
    "prototypical alone": losses.prototypical_loss,
    "multi-similarity": losses.multi_similarity_loss,
    "arcface": lambda x, y, **axis: losses.arcface_loss(x, y, jnp.eye(8, x.shape[1]), **axis),
    "proxy": lambda x, y, **axis: losses.proxy_anchor_loss(x, y, jnp.eye(8, x.shape[1]), **axis),
    "cosine softmax": lambda x, y, **axis: losses.cosine_softmax_loss(
        x, y, jnp.eye(8, x.shape[1]), **axis
    ),
}
ALL = GLOBAL | {
    "l1": lambda x, y: losses.pairwise_l1(x).mean(),
    "l2": lambda x, y: losses.pairwise_l2(x, x).mean(),
    "cosine": lambda x, y: losses.pairwise_cosine(x, x).mean(),
}
X = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
Y = ONE_CLASS_A_SHARD = np.arange(8) // 2


@pytest.mark.parametrize("name", ALL)
def test_finite_on_degenerate_batches(name):
    both = jax.jit(jax.value_and_grad(ALL[name]))
    rows = [np.zeros_like(X), np.ones_like(X), X * (np.arange(8) > 3)[:, None], X]
    labels = [ONE_CLASS_A_SHARD, np.zeros(8, int), np.arange(8)]
    cases = [
        (x.astype(t), y) for x in rows for y in labels for t in ("float32", "float16", jnp.bfloat16)
    ]
    for x, y in [*cases, (X[:1], np.zeros(1, int))]:
        value, gradient = both(x, y)
        assert value.dtype == np.float32
        assert np.isfinite(value) and np.isfinite(np.float32(gradient)).all()


@pytest.mark.parametrize("name", ALL)
def test_vmap_and_shard_map_give_each_batch_its_own_loss(name):
    x, y = np.stack([X, 2 * X[::-1]]), np.stack([ONE_CLASS_A_SHARD, np.arange(8) % 3])
    each = [jax.jit(ALL[name])(*batch) for batch in zip(x, y, strict=True)]
    assert_allclose(jax.jit(jax.vmap(ALL[name]))(x, y), each, rtol=1e-3, atol=1e-5)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    sharded = jax.shard_map(
        lambda x, y: ALL[name](x[0], y[0])[None], mesh=mesh, in_specs=P("d"), out_specs=P("d")
    )
    assert_allclose(jax.jit(sharded)(x, y), each, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", GLOBAL)
def test_axis_name_gives_the_global_loss_and_gradient(name):
    def loss(w, x, y, **axis):
        return GLOBAL[name](x @ w, y, **axis)

    w, y = X[:5] / 2, ONE_CLASS_A_SHARD
    expected = jax.jit(jax.value_and_grad(loss))(w, X, y)
    split = partial(loss, axis_name="d")
    mapped = jax.pmap(
        lambda *a: jax.lax.pmean(jax.value_and_grad(split)(*a), "d"), "d", in_axes=(None, 0, 0)
    )
    by_pmap = [result[3] for result in mapped(w, X.reshape(4, 2, 5), y.reshape(4, 2))]
    mesh, specs = jax.sharding.Mesh(jax.devices(), "d"), (P(), P("d"), P("d"))
    sharded = jax.shard_map(
        lambda *a: jax.lax.pmean(split(*a), "d"), mesh=mesh, in_specs=specs, out_specs=P()
    )
    for found in (by_pmap, jax.jit(jax.value_and_grad(sharded))(w, X, y)):
        for got, want in zip(found, expected, strict=True):
            assert_allclose(got, want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["all contrastive", "supcon", "hard", "semihard", "all siamese", "prototypical"]
)
def test_labels_wider_than_32_bits_stay_apart(name):
    wide = [Y << 32, (-Y << 40).tolist(), np.uint64(2**64 - 1) - np.uint64(Y << 32)]
    expected, *found = jax.jit(lambda x: [ALL[name](x, y) for y in [Y, *wide]])(X)
    assert expected > 0
    assert_allclose(found, expected, rtol=1e-6)


def test_wide_labels_of_support_and_queries_are_matched():
    expected = losses.prototypical_loss(X, Y, X[4:], Y[4:])
    assert losses.prototypical_loss(X, Y << 32, X[4:], np.uint64(Y[4:] << 32)) == expected


@pytest.mark.parametrize("name", ALL)
def test_no_loss_plans_an_n_by_n_by_k_array(name):
    shapes = jax.ShapeDtypeStruct((1024, 512), "float32"), jax.ShapeDtypeStruct((1024,), "int32")
    text = jax.jit(jax.grad(ALL[name])).lower(*shapes).as_text()
    assert "1024x512" in text and "1024x1024x512" not in text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.hscore(X, X[:4]), r"`f` has shape \(8, 5\) and `g` has shape \(4, 5\)"),
        (lambda: losses.hscore(X[0], X[0]), r"`f` must have shape \(rows, width\).*\(5,\)"),
        (lambda: losses.hscore(X, X, weights=X), r"`weights` has shape \(8, 5\) and `f`"),
        (lambda: losses.siamese_loss(X[:, :1], X[:, 0]), r"`logits` has shape \(8, 1\) and `same`"),
        (lambda: losses.pairwise_l2(X, X.T), r"`a` has shape \(8, 5\) and `b` has shape \(5, 8\)"),
        (lambda: losses.triplet_loss(X, X[:, 0]), "`labels` must be integers"),
        (lambda: losses.triplet_loss(X, np.arange(8), mining="easy"), "`mining`"),
        (lambda: losses.hscore(X * 1j, X), "`f` must be real"),
        (lambda: losses.multimodal_hscore([X]), "`views`"),
        (lambda: losses.hscore(X, X, weights=Y - 1), "`weights` must be .* not negative.* -1"),
        (lambda: losses.two_view_hscore(X, X, weights=Y * np.nan), "`weights` must be finite"),
        (lambda: losses.hscore(X, X, ddof=-1), "`ddof` must be at least 0"),
        (lambda: losses.label_hscore(X, Y << 32, X), "`labels` must be from 0 to 7.*4294967296"),
        (lambda: losses.cosine_softmax_loss(X, Y - 1, X), "`labels` must be from 0 to 7"),
        (lambda: losses.cosine_softmax_loss(X, Y, X, scale=0), "`scale` must be above 0"),
        (lambda: losses.contrastive_loss(X, X, Y), "`same` must be from 0 to 1.* 2"),
        (lambda: losses.siamese_loss(X[:3, 0], [-1, 0, 1]), "`same` must be"),
        (lambda: losses.contrastive_loss(X, X, Y > 0, margin=X[:, :1]), "`margin` must be one"),
        (lambda: losses.triplet_loss(X, Y, margin=-1), "`margin` must be at least 0"),
        (lambda: losses.all_pairs_contrastive_loss(X, Y, margin=np.nan), "`margin` must be finite"),
        (lambda: losses.supervised_contrastive_loss(X, Y, temperature=0), "`temperature`"),
        (lambda: jax.jit(lambda y: losses.prototypical_loss(X, Y << 32, X, y))(Y), "32 bits"),
    ],
)
def test_errors_name_the_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_imports_stay_light_and_change_nothing():
    support.python(
        "import os, sys; import fewshot_jax.cli; assert 'jax' not in sys.modules\n"
        "import jax, optax; before = dict(os.environ); from fewshot_jax import losses, optim\n"
        "assert not {'flax', 'sklearn', 'tensorflow_datasets', 'matplotlib'} & set(sys.modules)\n"
        "assert before == dict(os.environ)"
    )
