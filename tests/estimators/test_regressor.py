"""`MCRRegressor`'s means against scikit-learn's, and its intervals against their promise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn import datasets
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from fewshot_jax import MCRRegressor

NETWORK = {"hidden_layer_sizes": (32, 32), "max_steps": 600}


def noisy(kind, n=6000):
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(-2, 2, (n, 10)), rng.normal(size=n)
    if kind == "two modes":
        return x, x[:, 0] + rng.choice([-2, 2], n) + 0.2 * noise
    return x, x[:, 0] + (0.2 + np.abs(x[:, 1])) * noise


def covered(model, x, y):
    low, high = model.predict_interval(x).T
    return (low <= y) & (y <= high)


def test_it_passes_scikit_learns_checks():
    check_estimator(MCRRegressor())


def test_with_many_rows_it_is_least_squares_with_gaussian_quantiles():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 3)) * [1, 1e3, 1e-3]
    y = x @ [1, 2e-3, 3e3] + 5 + 2 * rng.normal(size=len(x))
    model, chances = MCRRegressor().fit(x, y), [0.05, 0.3, 0.5, 0.95]
    assert_allclose(model.predict(x), LinearRegression().fit(x, y).predict(x), atol=0.02)
    offsets = model.predict_quantiles(x[:500], chances) - model.predict(x[:500])[:, None]
    assert_allclose(offsets.mean(0), 2 * norm.ppf(chances), atol=0.08)
    assert model.predict_quantiles(x[:7], 0.5).shape == (7,)


@pytest.mark.parametrize("options", [{}, NETWORK | {"max_steps": 200}])
@pytest.mark.parametrize("jitter", [0, 0.1])
def test_intervals_hold_with_copies_and_with_several_rows_a_subject(jitter, options):
    rng, subjects = np.random.default_rng(0), np.arange(600) // 4
    x = rng.normal(size=(3000, 60))
    y = x[:, :3].sum(1) + rng.normal(size=3000)
    seen = (each[subjects] + rng.normal(0, jitter, each[subjects].shape) for each in (x, y))
    model = MCRRegressor(**options).fit(*seen, groups=subjects if jitter else None)
    # From 150 independent rows, the coverage has a standard deviation of about 0.03.
    assert 0.83 < covered(model, x[150:], y[150:]).mean() < 0.96


def test_a_table_of_categories_is_learned_though_its_rows_repeat():
    rng = np.random.default_rng(0)
    x, effects = np.eye(30)[np.arange(300) % 30], rng.normal(size=30)
    assert_allclose(MCRRegressor().fit(x, x @ effects).predict(np.eye(30)), effects, atol=1e-3)


def test_diabetes_matches_ridge():
    x, y = datasets.load_diabetes(return_X_y=True)
    peer = cross_val_score(RidgeCV(np.logspace(-3, 3, 13)), x, y).mean()
    assert cross_val_score(MCRRegressor(), x, y).mean() > peer - 0.01


def test_a_network_nears_the_best_possible_on_friedmans_problem():
    x, y = datasets.make_friedman1(6000, noise=1, random_state=0)
    model = MCRRegressor(**NETWORK).fit(x[:2000], y[:2000])
    assert model.score(x[2000:], y[2000:]) > 1 - 1 / y.var() - 0.03
    assert 0.87 < covered(model, x[2000:], y[2000:]).mean() < 0.93


@pytest.mark.parametrize("options", [{}, NETWORK])
@pytest.mark.parametrize("kind", ["uneven", "two modes"])
def test_intervals_cover_nine_tenths_wherever_the_noise_is(kind, options):
    x, y = noisy(kind)
    model = MCRRegressor(**options).fit(x[:2000], y[:2000])
    x, y = x[2000:], y[2000:]
    inside, quiet = covered(model, x, y), np.abs(x[:, 1]) < 1
    assert 0.87 < inside.mean() < 0.93
    assert 0.85 < inside[~quiet].mean() < 0.95
    assert 0.85 < inside[quiet].mean() < 0.95
    quantiles = model.predict_quantiles(x, np.linspace(0.02, 0.98, 25))
    assert (np.diff(quantiles) >= 0).all()
    if kind == "two modes":  # A bell of this variance would put the quartiles at ±1.35.
        assert_allclose((quantiles[:, [6, 18]] - x[:, :1]).mean(0), [-2, 2], atol=0.15)


def test_intervals_hold_where_x_says_nothing_of_y():
    x, y = noisy("uneven")
    x = x[:, 2:]
    model = MCRRegressor(**NETWORK).fit(x[:2000], y[:2000])
    assert np.abs(model.linear_.matrix).max() < 1e-4  # The case in which only the mean is left.
    assert 0.87 < covered(model, x[2000:], y[2000:]).mean() < 0.93


def test_odd_input_gets_the_right_answer_or_a_clear_error():
    x, y = noisy("uneven", 60)
    plain, padded = MCRRegressor().fit(x, y), np.c_[x, np.ones(60)]
    assert_allclose(
        MCRRegressor().fit(padded, y).predict_interval(padded), plain.predict_interval(x)
    )
    assert_allclose(MCRRegressor(**NETWORK).fit(x, np.full(60, 4)).predict_interval(x), 4)
    assert_allclose(MCRRegressor().fit(0 * x, y).predict(x), y.mean())
    three = MCRRegressor().fit([[0], [1], [2]], [1, 3, 5])
    assert_allclose(three.predict([[3]]), 7, atol=1e-3)
    for call, message in (
        (lambda: three.predict_interval([[3]]), "takes 19 training rows"),
        (lambda: MCRRegressor(**NETWORK).fit(x[:3], y[:3]), "at least 10"),
        (lambda: MCRRegressor().fit(x, y[1:]), "inconsistent numbers of samples"),
        (lambda: MCRRegressor().fit(x, np.where(y > 0, np.nan, y)), "y contains NaN"),
        (lambda: MCRRegressor().fit(x, y, groups=[1, 2]), r"`groups` has shape \(2,\)"),
        (lambda: MCRRegressor().fit(x, y, groups=["a"] * 60), "only one group"),
        (lambda: MCRRegressor().fit(x, y, groups=["a", "b", None] * 20), "missing"),
        (lambda: plain.predict_quantiles(x, [5, 95]), "between 0 and 1"),
        (lambda: plain.predict_interval(x, 90), "between 0 and 1"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
