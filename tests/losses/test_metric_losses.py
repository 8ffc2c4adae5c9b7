"""Each distance and metric loss against loops in float64."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

from fewshot_jax import losses


@st.composite
def batches(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    return rng.normal(size=(9, 4)), np.array([0, 0, 1, *rng.integers(0, 4, 6)])


@pytest.mark.parametrize(
    ("function", "metric"),
    [
        (losses.pairwise_l1, "cityblock"),
        (losses.pairwise_l2, "euclidean"),
        (losses.pairwise_squared_l2, "sqeuclidean"),
        (losses.pairwise_cosine, "cosine"),
    ],
)
@pytest.mark.parametrize("offset", [0, 1e4])
def test_distances(function, metric, offset):
    a, b = np.split(np.float32(np.random.default_rng(0).normal(offset, 1, (12, 6))), [5])
    assert_allclose(function(a, b), cdist(a, b, metric), rtol=1e-4, atol=1e-5)
    assert_allclose(function(a), cdist(a, a, metric), rtol=1e-4, atol=1e-5)


def test_pair_losses_by_hand():
    expected = (np.log(1 + np.exp(-2)) + np.log(1 + np.exp(1))) / 2
    assert_allclose(
        losses.siamese_loss(np.array([2.0, 1.0]), np.array([1, 0])), expected, rtol=1e-6
    )
    a, b = np.zeros((3, 2)), np.array([[3, 4], [0.6, 0.8], [6, 8]])
    assert_allclose(losses.contrastive_loss(a, b, [True, False, False], margin=3), (25 + 4 + 0) / 6)


@given(batches())
def test_all_pairs(batch):
    x, labels = batch
    d, logits = cdist(x, x), x @ x.T
    same = (labels[:, None] == labels) & ~np.eye(9, dtype=bool)
    different = labels[:, None] != labels
    contrastive = (np.mean(d[same] ** 2) + np.mean(np.maximum(2 - d[different], 0) ** 2)) / 4
    assert_allclose(losses.all_pairs_contrastive_loss(x, labels, margin=2), contrastive, rtol=1e-4)
    entropy = (
        np.logaddexp(0, -logits[same]).mean() + np.logaddexp(0, logits[different]).mean()
    ) / 2
    assert_allclose(losses.all_pairs_siamese_loss(logits, labels), entropy, rtol=1e-4)


def triplets(x, labels, mining):
    terms = []
    for anchor, row in enumerate(cdist(x, x)):
        positives = row[(labels == labels[anchor]) & (np.arange(len(x)) != anchor)]
        negatives = row[labels != labels[anchor]]
        if mining == "hard":
            terms += [positives.max() - negatives.min()] if len(positives) else []
        else:
            terms += [p - min(negatives[negatives > p], default=negatives.max()) for p in positives]
    return np.maximum(np.array(terms) + 0.5, 0).mean()


@pytest.mark.parametrize("mining", ["hard", "semihard"])
@given(batches())
def test_triplets_and_their_gradient(mining, batch):
    x, labels = batch
    both = jax.value_and_grad(losses.triplet_loss)
    value, gradient = jax.jit(both, static_argnames="mining")(x, labels, margin=0.5, mining=mining)
    assert_allclose(value, triplets(x, labels, mining), rtol=1e-4, atol=1e-6)
    step = 1e-7 * np.random.default_rng(0).normal(size=x.shape)
    change = (triplets(x + step, labels, mining) - triplets(x - step, labels, mining)) / 2
    assert_allclose(np.sum(gradient * step), change, rtol=1e-3, atol=1e-11)


@given(batches())
def test_supervised_contrastive(batch):
    x, labels = batch
    terms = []
    for anchor, row in enumerate((1 - cdist(x, x, "cosine")) / 0.2):
        others = np.arange(9) != anchor
        if (positive := labels[others] == labels[anchor]).any():
            terms.append(-log_softmax(row[others])[positive].mean())
    assert_allclose(
        losses.supervised_contrastive_loss(x, labels, temperature=0.2), np.mean(terms), rtol=1e-4
    )


@given(batches())
def test_prototypical_with_any_labels(batch):
    x, labels = batch[0], batch[1] * 100 - 7
    classes, own = np.unique(labels, return_inverse=True)
    logits = -cdist(x[::-1], [x[labels == c].mean(0) for c in classes], "sqeuclidean")
    expected = -log_softmax(logits, 1)[np.arange(9), own].mean()
    assert_allclose(losses.prototypical_loss(x, labels, x[::-1], labels), expected, rtol=1e-4)


@given(batches())
def test_cosine_softmax(batch):
    x, labels = batch
    logits = 8 * (1 - cdist(x, x[:4] + 1, "cosine") - 0.3 * np.eye(4)[labels])
    expected = -log_softmax(logits, 1)[np.arange(9), labels].mean()
    assert_allclose(
        losses.cosine_softmax_loss(x, labels, x[:4] + 1, scale=8, margin=0.3), expected, rtol=1e-4
    )


def test_traced_values_that_mean_nothing_give_nan():
    x = np.eye(2)
    for label in (-1, 2):
        assert np.isnan(jax.jit(losses.cosine_softmax_loss)(x, np.array([0, label]), x))
    assert np.isnan(jax.jit(losses.hscore)(x, x, weights=np.array([2, -1])))
    assert np.isnan(jax.jit(losses.contrastive_loss)(x, -x, np.array([0, 2])))


def test_narrow_labels_index_a_wide_table():
    table = np.random.default_rng(0).normal(size=(300, 4))
    x, labels = table[:3], np.array([0, 1, 100])
    for loss in (losses.cosine_softmax_loss, losses.label_hscore):
        for narrow in (np.int8(labels), np.uint8(labels)):
            assert_allclose(jax.jit(loss)(x, narrow, table), loss(x, labels, table), rtol=1e-4)


def test_same_may_be_plus_or_minus_one():
    a, b, same = np.zeros((2, 1)), np.array([[2.0], [0.5]]), np.array([1, -1])
    for compiled in (jax.jit, lambda loss: loss):
        assert compiled(losses.contrastive_loss)(a, b, same) == (2**2 + 0.5**2) / 4
        entropy = np.log1p(np.exp([-2, 0.5])).mean()
        assert_allclose(compiled(losses.siamese_loss)(b[:, 0], same), entropy, rtol=1e-6)


@pytest.mark.parametrize("width", [3, 512, 4096])
def test_equal_rows_are_zero_apart_and_no_others(width):
    e = np.random.default_rng(0).normal(5, 3, (40, width)).astype(np.float32)
    e[7], e[8] = e[0], e[0] + 0.05
    for distance in (losses.pairwise_l2, jax.jit(losses.pairwise_l2)):
        for others in ([e], [e[::-1][:35].copy()], []):
            found, expected = distance(e, *others), cdist(e, *others or [e])
            assert ((found == 0) == (expected == 0)).all()
            assert_allclose(found, expected, rtol=0.02)


def test_arcface_proxy_anchor_and_multi_similarity_against_their_papers():
    rng, labels = np.random.default_rng(0), np.array([0, 0, 1, 1, 1, 3])
    x, vectors = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in rng.normal(size=(2, 6, 4)))
    cosines, own = x @ vectors.T, np.eye(6, dtype=bool)[labels]

    logits = np.exp(8 * np.cos(np.arccos(cosines) + 0.2 * own))
    expected = -np.log(logits[own] / logits.sum(1)).mean()
    assert_allclose(losses.arcface_loss(x, labels, vectors, scale=8, margin=0.2), expected, 1e-5)

    pull = np.log1p((np.exp(-32 * (cosines - 0.1)) * own).sum(0)).sum() / 3
    push = np.log1p((np.exp(32 * (cosines + 0.1)) * ~own).sum(0)).mean()
    assert_allclose(losses.proxy_anchor_loss(x, labels, vectors), pull + push, 1e-5)

    same, excess = labels[:, None] == labels, x @ x.T - 0.5
    pull = np.log1p((np.exp(-2 * excess) * (same & ~np.eye(6, dtype=bool))).sum(1)) / 2
    push = np.log1p((np.exp(50 * excess) * ~same).sum(1)) / 50
    assert_allclose(losses.multi_similarity_loss(x, labels), np.mean(pull + push), 1e-5)
