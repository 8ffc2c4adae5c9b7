import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import optim, recipes
from fewshot_jax.optim import orthogonalize
from fewshot_jax.recipes.tasks import build_optimizer


def descend(optimizer, params, steps):
    """With a gradient of one everywhere."""
    state = optimizer.init(params)
    for _ in range(steps):
        updates, state = optimizer.update(jax.tree.map(np.ones_like, params), state, params)
        params = optax.apply_updates(params, updates)
    return params


def by_hand(rate, final, penalty, every, steps):
    w, v = 1.0, 0.0
    for step in range(steps):
        period = step // every
        v = min(0.5 + 0.01 * period, final) * v - rate * 0.99**period * (1 + 2 * penalty * w)
        w += v
    return w


def test_schedules_step_every_5000():
    steps = np.array([0, 4999, 5000, 10_000, 499_999])
    assert_allclose(optim.step_decay()(steps), 1e-3 * 0.99 ** np.array([0, 0, 1, 2, 99]), rtol=1e-5)
    assert_allclose(optim.momentum_ramp()(steps), [0.5, 0.5, 0.51, 0.52, 0.9], rtol=1e-6)


def test_each_layer_follows_its_own_settings():
    params = {"params": {name: {"kernel": np.ones((1, 1)), "bias": np.ones(1)} for name in "ab"}}
    optimizer = optim.layerwise_sgd({"a": optim.LayerSettings(0.1, 0.51, 0.05)}, every=2)
    found = descend(optimizer, params, 7)["params"]
    assert_allclose(found["a"]["kernel"], by_hand(0.1, 0.51, 0.05, 2, 7), rtol=1e-5)
    assert_allclose(found["a"]["bias"], by_hand(0.1, 0.51, 0, 2, 7), rtol=1e-5)
    assert_allclose(found["b"]["kernel"], by_hand(1e-3, 0.9, 0, 2, 7), rtol=1e-5)


def test_a_mistyped_layer_is_refused():
    with pytest.raises(ValueError, match="conv9"):
        optim.layerwise_sgd({"conv9": optim.LayerSettings()}).init({"conv1": np.ones(1)})


def test_the_koch_recipe_penalises_each_kind_of_layer():
    one = np.ones((1, 1))
    params = {
        "encoder": {"conv1": {"kernel": one}, "output": {"kernel": one}},
        "head": {"scale": one},
    }
    settings = recipes.SIAMESE["koch"].optimization.updated(learning_rate=0.5)
    found = jax.tree.leaves(descend(build_optimizer(settings, 3), params, 3))
    assert_allclose(
        np.ravel(found), [by_hand(0.5, 0.9, p, 5000, 3) for p in (2e-4, 1e-3, 0)], rtol=1e-5
    )


def test_the_paper_recipe_takes_keras_2s_first_adadelta_step():
    found = descend(build_optimizer(recipes.MCR["paper"].optimization, 1), np.zeros(1), 1)
    assert_allclose(found, -np.sqrt(1e-7 / (0.05 + 1e-7)), rtol=1e-5)


def test_inner_layers_may_override_all_of_an_outer_one():
    params = {"encoder": {"conv": np.ones(1, "f")}}
    optimizer = optim.per_layer(
        {"encoder": optax.scale(2), "conv": optax.scale(3)}, optax.identity()
    )
    assert optimizer.update(params, optimizer.init(params))[0] == {"encoder": {"conv": 3}}


def on_the_singular_values(update):
    matrix = update.reshape(-1, update.shape[-1])
    u, s, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return ((u * s) @ vt * 0.2 * max(matrix.shape) ** 0.5).reshape(update.shape)


@pytest.mark.parametrize("devices", [0, 2, 4])
def test_muon_applies_its_polynomial_to_the_singular_values_on_any_number_of_devices(devices):
    rng = np.random.default_rng(0)
    updates = [np.float32(rng.normal(size=shape)) for shape in [(3, 3, 8, 16), (4, 30), (40, 1)]]
    if devices:
        found = jax.pmap(lambda _: orthogonalize(updates, "d"), "d")(np.zeros(devices))
    else:
        found = orthogonalize(updates)
    for each, update in zip(found, updates, strict=True):
        expected = on_the_singular_values(np.float64(update))
        assert_allclose(each, np.broadcast_to(expected, each.shape), atol=1e-4)


def test_muon_leaves_a_zero_update_at_zero():
    assert not np.any(orthogonalize(np.zeros((5, 3), "f")))
