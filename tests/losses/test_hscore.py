import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fewshot_jax import losses

F = np.array([[1, 0], [0, 2], [-1, 1], [2, -1]])
G = np.array([[1, 1], [0, 1], [-2, 0], [1, -1]])


def reference(f, g, center=False, ddof=1):
    f, g = np.float64(f), np.float64(g)
    n, fc, gc = len(f), f - f.mean(0), g - g.mean(0)
    f, g = (fc, gc) if center else (f, g)
    return np.sum(fc * gc) / n - np.trace(f.T @ f @ g.T @ g) / (2 * (n - ddof) ** 2)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 1.125), ({"center": True}, 5 / 9), ({"center": True, "ddof": 0}, -0.5078125)],
)
def test_published_values(options, expected):
    assert_allclose(losses.neg_hscore(F, G, **options), expected, rtol=1e-5)


@given(st.integers(2, 9), st.integers(1, 12), st.booleans(), st.integers(0, 1))
def test_matches_float64_on_both_sides_of_the_product(n, k, center, ddof):
    f, g = normal(2, n, k)
    score = jax.jit(lambda f, g: losses.hscore(f, g, center=center, ddof=ddof))(f, g)
    assert_allclose(score, reference(f, g, center, ddof), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(6, 3), (3, 6)])
def test_gradient_matches_finite_differences(shape):
    f, g, direction = np.float64(normal(3, *shape))
    slope = (reference(f + 1e-6 * direction, g) - reference(f - 1e-6 * direction, g)) / 2e-6
    assert_allclose(np.sum(jax.grad(losses.hscore)(f, g) * direction), slope, rtol=1e-4)


def test_weights_mask_and_count_rows():
    f, g = normal(2, 5, 3)
    rows = [0, 1, 1, 3, 4, 4, 4]
    expected = reference(f[rows], g[rows])
    f[2] = np.nan
    assert_allclose(losses.hscore(f, g, weights=np.bincount(rows)), expected, rtol=1e-5)
    assert np.isfinite(jax.grad(losses.hscore)(f, g, weights=np.bincount(rows))).all()


def test_weights_that_sum_to_one_act_as_equal_rows():
    assert_allclose(losses.neg_hscore(F, G, weights=np.full(4, 0.25)), 1.125, rtol=1e-5)


def test_a_large_offset_does_not_cancel():
    f = normal(64, 4) + 1e4
    g = f + normal(64, 4, seed=1)
    assert_allclose(losses.hscore(f, g, center=True), reference(f, g, center=True), rtol=1e-4)


def test_nested_is_the_sum_over_prefixes():
    f, g = normal(2, 4, 6)
    expected = sum(reference(f[:, :k], g[:, :k]) for k in range(1, 7))
    assert_allclose(losses.nested_hscore(f, g), expected, rtol=1e-4)


def test_label_table_form_equals_one_hot_rows():
    f, table, labels = normal(6, 3), normal(4, 3, seed=1), np.array([0, 3, 1, 1, 2, 0])
    expected = reference(f, np.eye(4)[labels] @ table)
    assert_allclose(losses.label_hscore(f, labels, table), expected, rtol=1e-5)
    assert np.isnan(jax.jit(losses.label_hscore)(f, labels + 1, table))
    assert np.isnan(jax.jit(losses.label_hscore)(f, labels - 1, table))
    masked = losses.label_hscore(f, [*labels[:5], -(2**40)], table, weights=np.arange(6) < 5)
    assert_allclose(masked, reference(f[:5], table[labels[:5]]), rtol=1e-5)


def test_two_views_and_many_modalities():
    a, b, c = normal(3, 8, 3)
    pooled = reference(np.vstack([a, b]), np.vstack([b, a]), center=True)
    assert_allclose(losses.two_view_hscore(a, b), pooled, rtol=1e-5)
    pairs = sum(reference(x, y, center=True) for x, y in [(a, b), (a, c), (b, c)])
    assert_allclose(losses.multimodal_hscore([a, b, c]), pairs, rtol=1e-5)


def ascend(score, params):
    adam = optax.adam(optax.cosine_decay_schedule(0.05, 3000))

    def step(carry, _):
        params, state = carry
        updates, state = adam.update(jax.grad(lambda p: -score(*p))(params), state)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, adam.init(params)), length=3000)[0][0]


@pytest.fixture
def discrete():
    joint = np.random.default_rng(3).dirichlet(np.full(30, 0.4)).reshape(6, 5)
    independent = np.outer(joint.sum(1), joint.sum(0))
    singular = np.linalg.svd((joint - independent) / np.sqrt(independent), compute_uv=False)
    options = {"center": True, "ddof": 0, "weights": joint.ravel()}
    return *np.indices(joint.shape).reshape(2, -1), options, singular


@pytest.mark.parametrize("k", [1, 2, 4])
def test_ascent_reaches_half_the_squared_singular_values(discrete, k):
    x, y, options, singular = discrete

    def score(f, g):
        return losses.hscore(f[x], g[y], **options)

    best = score(*ascend(score, (normal(6, k), normal(5, k, seed=1))))
    assert_allclose(best, np.sum(singular[:k] ** 2) / 2, atol=1e-4)


def test_nested_ascent_finds_the_singular_values_in_order(discrete):
    x, y, options, singular = discrete
    f, g = ascend(
        lambda f, g: losses.nested_hscore(f[x], g[y], **options), (normal(6, 3), normal(5, 3))
    )
    covariances = [np.cov(f[x, i], g[y, i], aweights=options["weights"]) for i in range(3)]
    assert_allclose(
        [c[0, 1] / np.sqrt(c[0, 0] * c[1, 1]) for c in covariances], singular[:3], atol=2e-3
    )


def test_linear_features_of_gaussians_recover_cca():
    x = normal(2000, 4)
    y = x[:, :3] * [1.5, 0.7, 0.2] + normal(2000, 3, seed=1)
    x, y = x @ (np.eye(4) + 0.3 * normal(4, 4, seed=2)), jnp.asarray(y)
    qx, qy = (np.linalg.qr(np.float64(z - z.mean(0)))[0] for z in (x, y))
    canonical = np.linalg.svd(qx.T @ qy, compute_uv=False)
    start = (0.1 * normal(4, 2), 0.1 * normal(3, 2))
    a, b = ascend(lambda a, b: losses.nested_hscore(x @ a, y @ b, center=True, ddof=0), start)
    found = [np.corrcoef(x @ a[:, i], y @ b[:, i])[0, 1] for i in range(2)]
    assert_allclose(found, canonical[:2], atol=2e-3)
