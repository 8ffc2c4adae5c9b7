import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.covariance import ledoit_wolf
from sklearn.datasets import load_iris, make_circles
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from fewshot_jax import MCRClassifier, losses, mcr


def classes(n=60, k=5, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.resize([0, 0, 0, 1, 1, 2, 3], n))
    return rng.normal(size=(n, k)) + rng.normal(size=(4, k))[labels], labels


def between(f, labels):
    return np.cov(np.array([f[labels == c].mean(0) for c in labels]).T, ddof=0)


def test_best_g_is_the_closed_form_and_a_stationary_point():
    f, labels = classes()
    inverse = np.linalg.inv(np.cov(f.T, ddof=0))
    g = mcr.best_g(f, labels).g
    assert_allclose(
        g, [inverse @ (f[labels == c].mean(0) - f.mean(0)) for c in range(4)], atol=1e-10
    )
    score, slope = jax.value_and_grad(losses.label_hscore, 2)(f, labels, g, center=True, ddof=0)
    assert_allclose(score, np.trace(inverse @ between(f, labels)) / 2, rtol=1e-5)
    assert_allclose(slope, 0, atol=1e-5)
    assert_allclose(mcr.transferability(f, labels), 2 * score, rtol=1e-5)


def test_the_posterior_is_least_squares_on_one_hot_labels():
    (f, labels), (new, _) = classes(), classes(seed=1)
    weights = np.linalg.lstsq(np.c_[f, np.ones(60)], np.eye(4)[labels])[0]
    assert_allclose(
        mcr.posterior(new, mcr.best_g(f, labels)), np.c_[new, np.ones(60)] @ weights, atol=1e-10
    )


def test_probabilities_are_the_simplex_projection_and_ignore_the_batch():
    import optax

    f, labels = classes()
    model = mcr.best_g(f, labels)
    raw, found = mcr.posterior(f, model), mcr.probabilities(f, model)
    assert raw.min() < 0
    assert_allclose(found, jax.vmap(optax.projections.projection_simplex)(raw), atol=1e-6)
    assert_allclose(mcr.probabilities(f[:1], model), found[:1])


@pytest.mark.parametrize("k", [1, 2, 8])
def test_the_bound_and_what_reaches_it(k):
    f, labels = classes(k=k)
    assert 0 < mcr.transferability(f, labels) < min(k, 3)
    assert_allclose(mcr.transferability(np.eye(4)[labels], labels), 3)


def test_maximal_correlations_of_a_discrete_pair_are_its_singular_values():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 6, 500)
    y = (x + rng.geometric(0.6, 500)) % 4
    joint = np.histogram2d(x, y, (6, 4))[0] / 500
    independent = np.outer(joint.sum(1), joint.sum(0))
    singular = np.linalg.svd((joint - independent) / np.sqrt(independent), compute_uv=False)
    found = mcr.maximal_correlations(np.eye(6)[x], y)
    assert_allclose(found.correlations, singular[:3])
    f = (np.eye(6)[x] - found.mean) @ found.projection
    assert_allclose(f.T @ f / 500, np.eye(3), atol=1e-10)
    assert_allclose(f.T @ found.g[y] / 500, np.diag(singular[:3]), atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_repeated_and_rescaled_columns_change_nothing(dtype):
    f, labels = classes()
    padded = np.c_[
        f * [1e-6, 1, 1e6, 1, 1] + [0, 100, 0, 0, 0], np.full(60, 0.1), f[:, :2], f.sum(1) / 3
    ]
    assert_allclose(
        mcr.transferability(padded.astype(dtype), labels), mcr.transferability(f, labels), rtol=1e-4
    )
    assert mcr.transferability(np.ones((60, 3)), labels, shrinkage="auto") == 0


def test_more_features_than_rows():
    f, labels = classes(n=14, k=40)
    assert_allclose(mcr.transferability(f, labels), 3)
    z = (f - f.mean(0)) / f.std(0)
    shrunk, amount = ledoit_wolf(z)
    expected = (1 - amount) * np.trace(np.linalg.solve(shrunk, between(z, labels)))
    assert_allclose(mcr.transferability(f, labels, shrinkage="auto"), expected)


def test_whitening_makes_the_within_class_covariance_round():
    f, labels = classes()
    f = (f * [1, 2, 3, 4, 5]) @ mcr.within_class_whitening(f * [1, 2, 3, 4, 5], labels, 1.0)
    within = np.cov(f.T, ddof=0) - between(f, labels)
    assert_allclose(within / within[0, 0], np.eye(5), atol=1e-8)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("options", [{}, {"hidden_layer_sizes": (16,), "max_steps": 60}])
def test_the_estimator_passes_scikit_learns_checks(options):
    assert any(check["status"] == "passed" for check in check_estimator(MCRClassifier(**options)))


def test_string_labels_in_a_pipeline_and_a_grid_search():
    iris = load_iris()
    x, y = iris.data[30:], iris.target_names[iris.target[30:]]
    grid = {"mcrclassifier__n_components": [1, 2], "mcrclassifier__shrinkage": [0.0, "auto"]}
    search = GridSearchCV(make_pipeline(StandardScaler(), MCRClassifier()), grid).fit(x, y)
    assert search.best_score_ > 0.8 and set(search.predict(x)) == set(iris.target_names)


def test_a_learned_f_solves_what_a_linear_one_cannot():
    x, y = make_circles(300, noise=0.05, factor=0.5, random_state=0)
    assert MCRClassifier().fit(x[:200], y[:200]).score(x[200:], y[200:]) < 0.7
    assert (
        MCRClassifier(hidden_layer_sizes=(32,)).fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.97
    )
