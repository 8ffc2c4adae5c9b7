"""`MaximalCorrelation` against the cases whose answer is known."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import CCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from fewshot_jax import MaximalCorrelation, mcr

NETWORK = {"hidden_layer_sizes": (32, 32), "max_steps": 400}


def correlations(u, v):
    return np.diag(np.corrcoef(u.T, v.T)[: u.shape[1], u.shape[1] :])


def linked(n=1000, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n, 3))
    return [z @ rng.normal(size=(3, k)) + rng.normal(size=(n, k)) for k in (6, 5)]


def test_gaussians_under_monotone_maps_give_the_powers_of_rho():
    x, noise = np.random.default_rng(0).normal(size=(2, 20_000, 1))
    y = 0.8 * x + 0.6 * noise
    pair = MaximalCorrelation(3, **NETWORK).fit(np.exp(3 * x), -(y**3))
    assert_allclose(pair.correlations_, [0.8, 0.64, 0.512], atol=0.03)
    u, v = pair.transform(np.exp(3 * x), -(y**3))
    hermite = np.c_[x, x**2 - 1, x**3 - 3 * x]
    assert (np.abs(correlations(u, hermite)) > 0.95).all()
    for side in (u, v):
        assert_allclose(side.mean(0), 0, atol=1e-8)
        assert_allclose(np.cov(side.T, ddof=0), np.eye(3), atol=1e-8)


def test_discrete_pairs_give_the_singular_values_of_their_table():
    rng = np.random.default_rng(0)
    a, b = np.divmod(rng.choice(30, 20_000, p=rng.dirichlet(np.full(30, 0.4))), 6)
    table = np.histogram2d(a, b, (5, 6))[0]
    expected = np.linalg.svd(table / np.sqrt(np.outer(table.sum(1), table.sum(0))))[1][1:4]
    for options, x, y, error in (
        ({"shrinkage": 0}, np.eye(5)[a], np.eye(6)[b], 1e-9),
        ({}, np.eye(5)[a], np.eye(6)[b], 1e-6),
        (NETWORK, a[:, None], b, 1e-3),
    ):
        pair = MaximalCorrelation(3, **options).fit(x, y)
        assert_allclose(correlations(*pair.transform(x, y)), expected, atol=error)
        assert_allclose(pair.correlations_, expected, atol=0.01)


def test_the_linear_case_is_cca():
    x, y = linked()
    ours = MaximalCorrelation(3).fit(x, y).transform(x, y)
    theirs = CCA(3, tol=1e-14, max_iter=5000).fit_transform(x, y)
    for own, other in zip(ours, theirs, strict=True):
        assert_allclose(np.abs(correlations(own, other)), 1, atol=1e-6)
    assert_allclose(correlations(*ours), correlations(*theirs), atol=1e-6)


def test_labels_are_the_case_of_one_hot_rows():
    x, y = linked()
    labels = y[:, :4].argmax(1)
    special = mcr.maximal_correlations(x, labels, shrinkage=0)
    pair = MaximalCorrelation(3, shrinkage=0).fit(x, np.eye(4)[labels])
    u, v = pair.transform(x, np.eye(4)[labels])
    assert_allclose(correlations(u, v), special.correlations)
    assert_allclose(np.abs(u), np.abs((x - special.mean) @ special.projection), atol=1e-9)
    assert_allclose(np.abs(v), np.abs(special.g[labels]), atol=1e-9)


@pytest.mark.parametrize(("width", "options"), [(5, {}), (200, {}), (900, {}), (20, NETWORK)])
def test_unrelated_data_scores_near_zero(width, options):
    x, y = np.random.default_rng(width).normal(size=(2, 600, width))
    assert MaximalCorrelation(3, **options).fit(x, y).correlations_.max() < 0.12


def test_wide_sides_get_a_ridge_and_the_correlation_to_expect():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(3000, 1))
    x, y = 0.2 * z * rng.normal(size=(2, 1, 150)) + rng.normal(size=(2, 3000, 150))
    pair = MaximalCorrelation().fit(x[:200], y[:200])
    assert pair.score(x[200:], y[200:]) == pytest.approx(pair.correlations_[0], abs=0.08)
    assert pair.correlations_[0] > 0.6
    assert MaximalCorrelation(shrinkage=0).fit(x[:200], y[:200]).score(x[200:], y[200:]) < 0.3


@pytest.mark.parametrize(("width", "options"), [(3, {}), (100, {}), (1, NETWORK)])
def test_copies_of_unrelated_rows_are_no_evidence(width, options):
    x, y = np.random.default_rng(width).normal(size=(2, 150, width)).repeat(4, 1)
    assert MaximalCorrelation(**options).fit(x, y).correlations_[0] < 0.2


def test_the_rows_of_a_subject_are_held_out_together():
    rng, subjects = np.random.default_rng(0), np.arange(600) // 4
    x, y = rng.normal(size=(2, 150, 60))[:, subjects] + rng.normal(0, 0.1, (2, 600, 60))
    assert MaximalCorrelation().fit(x, y).correlations_[0] > 0.7
    assert MaximalCorrelation().fit(x, y, groups=subjects.astype(str)).correlations_[0] < 0.2


def test_categories_that_determine_each_other_correlate_wholly():
    codes = np.eye(40)[np.arange(600) % 40]
    scaled = StandardScaler().fit_transform(codes)
    assert_allclose(MaximalCorrelation(3).fit(scaled, codes[:, ::-1]).correlations_, 1, atol=1e-3)


def test_text_is_read_as_categories():
    x, y = linked()
    labels = y[:, :3].argmax(1)
    names = np.array(["ash", "elm", "oak"])[labels]
    expected = MaximalCorrelation(2).fit(x, np.eye(3)[labels]).transform(x, np.eye(3)[labels])
    for text in (names, list(names), pd.Series(names), pd.Series(names, dtype="category")):
        pair = MaximalCorrelation(2).fit(x, y=text)
        assert_allclose(pair.transform(x, y=text), expected)
    with pytest.raises(ValueError, match="yew"):
        pair.transform(x[:1], ["yew"])
    frame = pd.DataFrame({"tree": names, "height": y[:, 4]})
    mixed = MaximalCorrelation(3).fit(x, Y=frame)
    numbers = MaximalCorrelation(3).fit(x, np.c_[y[:, 4], np.eye(3)[labels]])
    assert_allclose(mixed.correlations_, numbers.correlations_)
    assert_allclose(mixed.transform(x, frame.to_numpy().tolist()), mixed.transform(x, frame))
    with pytest.raises(ValueError, match=r"columns \['height', 'tree'\], but had"):
        mixed.transform(x, frame[["height", "tree"]])


def test_wide_sides_need_little_more_memory_than_they_take():
    x, y = np.random.default_rng(0).normal(size=(2, 20, 5000))
    tracemalloc.start()
    MaximalCorrelation().fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * x.nbytes


def test_constant_columns_and_units_change_nothing():
    x, y = linked()
    expected = MaximalCorrelation(2).fit(x, y)
    odd = np.c_[x * 10.0 ** np.arange(-6, 12, 3) + 7, np.full(len(x), 3)]
    found = MaximalCorrelation(2).fit(odd, np.c_[y, np.zeros(len(y))])
    assert_allclose(found.correlations_, expected.correlations_, atol=1e-3)
    assert_allclose(np.abs(found.transform(odd)), np.abs(expected.transform(x)), atol=1e-2)


def test_bad_input_is_named():
    x, y = linked(50)
    for count, sides, message in (
        (1, (x, y[:49]), "50 rows and Y has 49"),
        (1, (x, np.where(y > 2, np.nan, y)), "Y contains NaN"),
        (1, (x[:3], y[:3]), "at least 10"),
        (1, (x, np.ones(50)), "Y is the same in every row"),
        (6, (x, y), "narrower side gives only 5"),
        (2, (x, np.c_[y[:, 0], 2 * y[:, 0]]), "vary number only 1"),
    ):
        with pytest.raises(ValueError, match=message):
            MaximalCorrelation(count).fit(*sides)
    with pytest.raises(ValueError, match="`groups` leaves only 1 row"):
        MaximalCorrelation().fit(x, y, groups=np.arange(50) > 0)
    with pytest.raises(ValueError, match="Y has 4 columns, but had 5"):
        MaximalCorrelation().fit(x, y).transform(x, y[:, :4])


def test_it_is_a_scikit_learn_transformer():
    check_estimator(MaximalCorrelation())
    x, y = linked()
    assert make_pipeline(MaximalCorrelation(2), StandardScaler()).fit_transform(x, y).shape[1] == 2
