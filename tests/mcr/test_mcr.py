import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from fewshot_jax import losses, mcr


def classes(n=60, k=5, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.resize([0, 0, 0, 1, 1, 2, 3], n))
    return rng.normal(size=(n, k)) + rng.normal(size=(4, k))[labels], labels


def between(f, labels):
    return np.cov(np.array([f[labels == c].mean(0) for c in labels]).T, ddof=0)


def test_best_g_is_the_closed_form_and_a_stationary_point():
    f, labels = classes()
    inverse = np.linalg.inv(np.cov(f.T, ddof=0))
    g = mcr.best_g(f, labels, shrinkage=0).g
    assert_allclose(
        g, [inverse @ (f[labels == c].mean(0) - f.mean(0)) for c in range(4)], atol=1e-10
    )
    score, slope = jax.value_and_grad(losses.label_hscore, 2)(f, labels, g, center=True, ddof=0)
    assert_allclose(score, np.trace(inverse @ between(f, labels)) / 2, rtol=1e-5)
    assert_allclose(slope, 0, atol=1e-5)
    assert_allclose(mcr.transferability(f, labels, shrinkage=0), 2 * score, rtol=1e-5)


def test_the_posterior_is_least_squares_on_one_hot_labels():
    (f, labels), (new, _) = classes(), classes(seed=1)
    weights = np.linalg.lstsq(np.c_[f, np.ones(60)], np.eye(4)[labels])[0]
    assert_allclose(
        mcr.posterior(new, mcr.best_g(f, labels, shrinkage=0)),
        np.c_[new, np.ones(60)] @ weights,
        atol=1e-10,
    )


def test_probabilities_are_the_simplex_projection_and_ignore_the_batch():
    import optax

    f, labels = classes()
    model = mcr.best_g(f, labels, shrinkage=0)
    raw, found = mcr.posterior(f, model), mcr.probabilities(f, model)
    assert raw.min() < 0
    assert_allclose(found, jax.vmap(optax.projections.projection_simplex)(raw), atol=1e-6)
    assert_allclose(mcr.probabilities(f[:1], model), found[:1])


@pytest.mark.parametrize("k", [1, 2, 8])
def test_the_bound_and_what_reaches_it(k):
    f, labels = classes(k=k)
    assert 0 < mcr.transferability(f, labels, shrinkage=0) < min(k, 3)
    assert_allclose(mcr.transferability(np.eye(4)[labels], labels, shrinkage=0), 3)


def test_maximal_correlations_of_a_discrete_pair_are_its_singular_values():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 6, 500)
    y = (x + rng.geometric(0.6, 500)) % 4
    joint = np.histogram2d(x, y, (6, 4))[0] / 500
    independent = np.outer(joint.sum(1), joint.sum(0))
    singular = np.linalg.svd((joint - independent) / np.sqrt(independent), compute_uv=False)
    found = mcr.maximal_correlations(np.eye(6)[x], y, shrinkage=0)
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
        mcr.transferability(padded.astype(dtype), labels, shrinkage=0),
        mcr.transferability(f, labels, shrinkage=0),
        rtol=1e-4,
    )
    assert mcr.transferability(np.ones((60, 3)), labels, shrinkage="auto") == 0


def test_more_features_than_rows():
    f, labels = classes(n=14, k=40)
    assert_allclose(mcr.transferability(f, labels, shrinkage=0), 3)
    z = (f - f.mean(0)) / f.std(0)
    shrunk, amount = ledoit_wolf(z)
    expected = (1 - amount) * np.trace(np.linalg.solve(shrunk, between(z, labels)))
    assert_allclose(mcr.transferability(f, labels, shrinkage="ledoit-wolf"), expected)


def test_numeric_shrinkage_moves_the_standardised_covariance_toward_the_identity():
    f, labels = classes()
    f = np.c_[f, f[:, :1] + 0.1 * classes(k=30, seed=1)[0]]
    shrunk = 0.6 * np.cov(f.T, ddof=0) + 0.4 * np.diag(f.var(0))
    g = [np.linalg.solve(shrunk, f[labels == c].mean(0) - f.mean(0)) for c in range(4)]
    model = mcr.best_g(f, labels, shrinkage=0.4)
    assert_allclose(model.g, g, atol=1e-10)
    copies = np.tile(np.eye(4)[labels], 20)
    assert mcr.maximal_correlations(copies, labels, shrinkage=0.9).correlations.max() <= 1


def test_the_default_score_is_that_of_leaving_each_row_out():
    f, labels = classes(n=42, k=20)
    found = mcr.maximal_correlations(f, labels)
    # Columns of a size keep their unit, and are scaled to a mean variance of one.
    z, codes = f / np.sqrt(f.var(0).mean()), np.eye(4)[labels] / np.sqrt(found.prior)

    def error(alpha):
        predicted = cross_val_predict(Ridge(42 * alpha), z, codes, cv=LeaveOneOut())
        return np.sum((predicted - codes) ** 2)

    best = min(error(alpha) for alpha in np.geomspace(0.1, 3, 7))
    assert_allclose(mcr.transferability(f, labels), 3 * (1 - best / error(1e12)), rtol=0.01)


@pytest.mark.parametrize("width", [1, 30, 150, 199, 2000])
def test_noise_of_any_width_scores_near_zero(width):
    rng, labels = np.random.default_rng(width), np.arange(200) % 5
    noise = rng.normal(size=(200, width))
    for f in (noise, noise.cumsum(1), np.exp(noise) * 10 ** rng.uniform(-3, 3, width)):
        assert 0 <= mcr.transferability(f, labels) < 0.1
        assert mcr.maximal_correlations(f, labels).correlations.max() < 0.3


def test_the_default_score_and_correlations_estimate_the_population_ones():
    f, labels = classes(n=20_000, k=8)
    truth = mcr.maximal_correlations(f, labels, shrinkage=0).correlations
    f, labels = f[:400], labels[:400]
    assert_allclose(mcr.transferability(f, labels), np.sum(truth**2), rtol=0.1)
    assert_allclose(mcr.maximal_correlations(f, labels).correlations, truth, atol=0.07)
    with pytest.raises(ValueError, match="one row of each class"):
        mcr.transferability(f, np.arange(400))


@pytest.mark.parametrize("shrinkage", ["auto", 0])
@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16])
def test_half_precision_scores_as_single_does(dtype, shrinkage):
    f, labels = classes(n=200, k=8)
    f = np.float32(f @ np.random.default_rng(0).normal(size=(8, 150)))
    scores = [mcr.transferability(x, labels, shrinkage=shrinkage) for x in (f.astype(dtype), f)]
    assert_allclose(*scores, rtol=0.02)


@pytest.mark.parametrize("function", [mcr.best_g, mcr.maximal_correlations, mcr.transferability])
def test_continuous_labels_and_bad_weights_are_refused(function):
    f, labels = classes()
    for bad in (f[:, 0], f[:, 0].astype(object), np.where(labels, labels, np.nan)):
        with pytest.raises(ValueError, match="continuous"):
            function(f, bad)
    for bad in (labels - 1, 0 * labels, labels[1:]):
        with pytest.raises(ValueError, match="`sample_weight`"):
            function(f, labels.astype(float), sample_weight=bad)


@pytest.mark.parametrize("shrinkage", ["auto", "ledoit-wolf", 0])
def test_weights_repeat_rows_and_may_sum_to_one(shrinkage):
    (f, labels), counts = classes(), np.arange(60) % 4

    def g(*data, **weights):
        return mcr.best_g(*data, shrinkage=shrinkage, **weights).g

    repeated = g(f.repeat(counts, 0), labels.repeat(counts))
    assert_allclose(g(f, labels, sample_weight=counts), repeated, atol=1e-9)
    assert_allclose(g(f, labels, sample_weight=np.full(60, 1 / 60)), g(f, labels), atol=1e-9)


def test_whitening_makes_the_within_class_covariance_round():
    f, labels = classes()
    f = (f * [1, 2, 3, 4, 5]) @ mcr.within_class_whitening(f * [1, 2, 3, 4, 5], labels, 1.0)
    within = np.cov(f.T, ddof=0) - between(f, labels)
    assert_allclose(within / within[0, 0], np.eye(5), atol=1e-8)


@pytest.mark.parametrize("width", [3, 40, 400])
def test_copies_are_no_evidence(width):
    rng, labels = np.random.default_rng(width), np.arange(120) % 4
    resampled = rng.integers(0, 120, 360)
    for f in (rng.normal(size=(120, width)), rng.integers(0, 2, (120, width + 20))):
        assert mcr.transferability(f[resampled], labels[resampled]) < 0.15
        f = f + (labels == 0)[:, None]
        once, twice = (
            mcr.maximal_correlations(np.tile(f, (times, 1)), np.tile(labels, times)).correlations
            for times in (1, 2)
        )
        assert_allclose(twice, once, atol=1e-6)


def test_equal_rows_of_discrete_features_are_independent_draws():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 40, 2000)
    noisy = (x + rng.geometric(0.7, 2000)) % 4
    exact = mcr.transferability(np.eye(40)[x], noisy, shrinkage=0)
    for codes in (np.eye(40), rng.normal(size=(40, 60))):
        assert mcr.transferability(codes[x], noisy) == pytest.approx(exact, abs=0.1)
    assert mcr.transferability(np.eye(40)[x], x) == pytest.approx(39)
