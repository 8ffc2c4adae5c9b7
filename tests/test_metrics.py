"""The measures against their definitions in float64, and against scikit-learn."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score, roc_curve

from fewshot_jax import FewshotError, metrics

RNG = np.random.default_rng(0)
LABELS = np.r_[RNG.integers(0, 60, 699), 99]
X = RNG.normal(size=(100, 8))[LABELS] + RNG.normal(0, 0.8, (700, 8))


def of_ranking(hits, ks):
    count = hits.sum()
    precisions = (hits * hits.cumsum() / np.arange(1, len(hits) + 1))[:count]
    return [*(hits[:k].any() for k in ks), hits[:count].mean(), precisions.sum() / count]


def flat(found):
    return [*found.recall_at.values(), found.r_precision, found.map_at_r]


@pytest.mark.parametrize("separate", [False, True])
def test_retrieval_against_a_full_sort(separate):
    queries, rows = (slice(200), slice(200, None)) if separate else (slice(None),) * 2
    order = np.argsort(cdist(X[queries], X[rows], "cosine"), 1)[:, 1 - separate :]
    hits = LABELS[rows][order] == LABELS[queries, None]
    expected = [of_ranking(row, (1, 4)) for row in hits if row.any()]
    reference = (X[rows], LABELS[rows].astype(str)) if separate else ()
    found = metrics.retrieval(X[queries], LABELS[queries].astype(str), *reference, ks=(1, 4))
    assert_allclose(flat(found), np.mean(expected, 0), atol=1e-9)
    assert found.queries == len(expected)


def test_ties_get_the_mean_over_all_their_orders():
    reference, labels = np.array([[1, 0.0], *[[1, 1]] * 4, [0, 1]]), np.array([1, 0, 1, 0, 1, 0])
    orders = ([0, *middle, 5] for middle in itertools.permutations(range(1, 5)))
    expected = np.mean([of_ranking(labels[order] == 0, (1, 2, 3)) for order in orders], 0)
    assert_allclose(
        flat(metrics.retrieval([[1, 0]], [0], reference, labels, ks=(1, 2, 3))), expected
    )
    collapsed = np.tile(RNG.normal(size=33), (101, 1)), np.arange(101) // 51
    assert metrics.retrieval(*collapsed).recall_at[1] == pytest.approx(0.495, abs=1e-3)


def test_verification_and_open_set_equal_scikit_learns():
    cosines, pairs = 1 - cdist(X, X, "cosine"), np.triu_indices(700, 1)
    same, found = (LABELS[:, None] == LABELS)[pairs], metrics.verification(X, LABELS)
    false, true, _ = roc_curve(same, cosines[pairs], drop_intermediate=False)
    assert found.auroc == pytest.approx(roc_auc_score(same, cosines[pairs]), abs=1e-6)
    assert found.true_accept_rate(0.01) == pytest.approx(true[false <= 0.01].max(), abs=1e-3)
    assert found.equal_error_rate == pytest.approx(false[abs(false + true - 1).argmin()], abs=1e-3)
    expected = roc_auc_score(np.isin(LABELS[30:], LABELS[:30]), cosines[30:, :30].max(1))
    assert metrics.open_set(X[30:], LABELS[30:], X[:30], LABELS[:30]).auroc == pytest.approx(
        expected
    )
    assert metrics.verification(np.ones((9, 3)), np.arange(9) // 3).auroc == 0.5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((X, LABELS[:5]), r"\(700, 8\) and its labels \(5,\)"),
        ((X * np.nan, LABELS), "NaN"),
        ((X, LABELS, X[:, :3], LABELS), "width 8"),
        ((X, np.arange(700)), "classmate|both positives and negatives"),
    ],
)
def test_bad_input_is_named(given, message):
    for measure in (metrics.retrieval, metrics.verification):
        with pytest.raises(FewshotError, match=message):
            measure(*given)


def test_large_sets_give_the_same_through_jax(monkeypatch):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(100, 8)).repeat(2, 0), rng.integers(5, size=200)
    expected = metrics.retrieval(x, labels)
    monkeypatch.setattr(metrics, "_WORTH_COMPILING", 0)
    assert metrics.retrieval(x, labels) == expected
