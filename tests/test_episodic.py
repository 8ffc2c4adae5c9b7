"""The heads against closed forms and scikit-learn, and as losses for `train`."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression, Ridge

from fewshot_jax import diffusion, episodic, evaluate, losses, train
from fewshot_jax.models import MLP

RNG = np.random.default_rng(0)
LABELS = np.array([2, 0, 1, 0, 2, 2, 1, 0, 0])
CENTRES = RNG.normal(size=(3, 6))
SUPPORT, QUERIES = (CENTRES[y] + RNG.normal(size=(len(y), 6)) for y in (LABELS, np.arange(12) % 3))
ONE_HOT = np.eye(3)[LABELS]
HEADS = [getattr(episodic, name) for name in episodic.__all__ if name != "loss"]


def logits(head, **options):
    return np.asarray(head(SUPPORT, LABELS, QUERIES, 3, **options))


def test_prototypes_matching_and_ridge_against_their_formulas():
    means = [SUPPORT[label == LABELS].mean(0) for label in range(3)]
    assert_allclose(logits(episodic.prototypes), -cdist(QUERIES, means, "sqeuclidean"), atol=1e-4)
    attention = softmax((1 - cdist(QUERIES, SUPPORT, "cosine")) / 0.5, 1)
    assert_allclose(np.exp(logits(episodic.matching, temperature=0.5)), attention @ ONE_HOT, 1e-4)
    expected = Ridge(2, fit_intercept=False).fit(SUPPORT, ONE_HOT).predict(QUERIES)
    assert_allclose(logits(episodic.ridge, alpha=2, scale=1), expected, atol=1e-4)


@pytest.mark.parametrize("alpha", [1, 0.1])
def test_logistic_reaches_scikit_learns_optimum(alpha):
    peer = LogisticRegression(alpha=alpha, tol=1e-10, max_iter=5000).fit(SUPPORT, LABELS)
    found = softmax(logits(episodic.logistic, alpha=alpha), 1)
    assert_allclose(found, peer.predict_proba(QUERIES), atol=0.01)


def test_mcr_is_the_papers_posterior_under_a_ridged_covariance():
    centred, prior = SUPPORT - SUPPORT.mean(0), ONE_HOT.mean(0)
    covariance = centred.T @ centred / 9
    covariance += 0.3 * np.trace(covariance) / 9 * np.eye(6)
    g = [np.linalg.solve(covariance, centred[label == LABELS].mean(0)) for label in range(3)]
    expected = prior * (1 + (QUERIES - SUPPORT.mean(0)) @ np.transpose(g))
    assert_allclose(logits(episodic.mcr, shrinkage=0.3, scale=1), expected, atol=1e-4)


def test_the_graph_follows_queries_along_a_curve_that_prototypes_cut():
    angles = np.r_[np.linspace(0, 2.4, 8), np.pi + np.linspace(0, 2.4, 8)]
    x, truth = np.c_[np.cos(angles), np.sin(angles)], np.arange(16) // 8
    right = [
        np.mean(head(x[[0, 8]], [0, 1], x, 2).argmax(1) == truth)
        for head in (episodic.prototypes, partial(episodic.graph, neighbours=2, direct=0, means=0))
    ]
    assert right[0] < 0.7 and right[1] > 0.9


def test_a_row_is_compared_with_a_class_mean_that_leaves_it_out():
    x = np.array([[1.0, 0], [0, 1], [0.6, 0.8]])
    found = diffusion.to_means(x @ x.T, np.array([[1.0], [1], [0]]))
    assert_allclose(found[:, 0], [0, 0, 1.4 / 2**0.5], atol=1e-12)


@pytest.mark.parametrize("head", HEADS, ids=lambda head: head.__name__)
def test_heads_map_and_differentiate_even_on_equal_rows(head):
    def loss(support, queries):
        return jax.nn.log_softmax(head(support, LABELS, queries, 3))[:, 0].mean()

    both = [np.stack([x, np.ones_like(x)]) for x in (SUPPORT, QUERIES)]
    values, grads = jax.jit(jax.vmap(jax.value_and_grad(loss)))(*both)
    assert_allclose(values[0], log_softmax(logits(head), 1)[:, 0].mean(), atol=1e-3)
    assert np.isfinite(grads).all()
    step = 3e-3 * np.asarray(grads[0]) / np.linalg.norm(grads[0])
    slope = (jax.jit(loss)(SUPPORT + step, QUERIES) - jax.jit(loss)(SUPPORT - step, QUERIES)) / 6e-3
    assert slope == pytest.approx(np.linalg.norm(grads[0]), rel=0.05)


def test_the_loss_takes_each_classs_first_rows_as_its_support():
    labels, x = np.array([5, 9, 9, 5, 5, 9]), SUPPORT[:6]
    distances = cdist(x[[4, 5]], [x[[0, 3]].mean(0), x[[1, 2]].mean(0)], "sqeuclidean")
    expected = -np.diag(log_softmax(-distances, 1)).mean()
    assert episodic.loss(episodic.prototypes, shots=2)(x, labels) == pytest.approx(expected, 1e-4)
    with pytest.raises(ValueError, match="examples_per_class"):
        episodic.loss(episodic.prototypes, shots=3)(x, labels)


def own_head(support, labels, queries, ways):
    one_hot = jax.nn.one_hot(labels, ways)
    return queries @ (one_hot.T @ support / one_hot.sum(0)[:, None]).T


@pytest.mark.parametrize(
    "loss",
    [episodic.loss(episodic.mcr, shots=2), episodic.loss(own_head), losses.prototypical_loss],
)
def test_training_through_a_head_finds_the_columns_that_matter(loss):
    rng, labels = np.random.default_rng(0), np.arange(600) // 20
    signal = rng.normal(size=(30, 4))[labels] + rng.normal(0, 0.1, (600, 4))
    x, seen = np.c_[signal, rng.normal(0, 2, (600, 12))], labels < 20
    trained = train(MLP((), 8), loss, x[seen], labels[seen], steps=600, examples_per_class=4)
    before, after = (
        evaluate(each, labels[~seen], ways=5, queries=3, episodes=100).accuracy
        for each in (x[~seen], trained.embed(x[~seen]))
    )
    assert before < 0.4 and after > 0.6
