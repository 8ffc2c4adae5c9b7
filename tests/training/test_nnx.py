"""Instances of Flax NNX modules, from `train` to a file, a gallery and NNX again."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from fewshot_jax import FewshotError, Gallery, load_model, train
from tests.training.test_train import X, Y, interrupted_once, squares


class Gain(nnx.Param):
    """A kind of parameter of the caller's own, as `nnx.LoRAParam` is."""


class Network(nnx.Module):
    def __init__(self, seed=0, rate=0.0):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.Sequential(
            nnx.Linear(4, 6, use_bias=False, rngs=rngs),
            nnx.BatchNorm(6, momentum=0.5, rngs=rngs),
            nnx.Dropout(rate, rngs=rngs),
            nnx.Linear(6, 2, rngs=rngs),
        )
        self.gain, self.calls = Gain(jnp.ones(2)), nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return self.layers(x) * self.gain[...]


def arrays(module):
    return jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngState))))


def test_steps_on_four_devices_are_those_of_a_plain_nnx_loop():
    module, expected = Network(), Network()
    trained = train(module, squares, X, Y, steps=3, optimizer=optax.sgd(0.05))
    chex.assert_trees_all_equal(arrays(module), arrays(expected))

    optimizer = nnx.Optimizer(expected, optax.sgd(0.05), wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: squares(m(X), Y))(m)))
    for _ in range(3):
        step(expected, optimizer)
    found = trained.to_nnx()
    assert type(found) is Network
    chex.assert_trees_all_close(arrays(found), arrays(expected), atol=1e-5)
    expected.eval()
    assert_allclose(trained.embed(X), expected(X), atol=1e-5)
    assert_allclose(found(X), expected(X), atol=1e-5)


def test_a_run_with_dropout_resumes_saves_exports_and_serves_a_gallery():
    module = Network(rate=0.5)
    trained = interrupted_once(module, squares, X, Y, steps=4)
    whole = train(module, squares, X, Y, steps=4)
    chex.assert_trees_all_close(trained.variables, whole.variables, atol=1e-6)
    with pytest.raises(FewshotError, match="initializer of the weights"):
        train(Network(seed=1, rate=0.5), squares, X, Y, steps=4, out="run")

    trained.save("model")
    with pytest.raises(FewshotError, match="your own module, Network"):
        load_model("model")
    with pytest.raises(FewshotError, match="another Network"):
        load_model("model", nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    without_weights = nnx.eval_shape(lambda: Network(rate=0.5))
    assert_allclose(load_model("model", without_weights).embed(X), trained.embed(X), atol=1e-6)

    trained.export("model.jax")
    exported = jax.export.deserialize(bytearray(Path("model.jax").read_bytes()))
    assert_allclose(exported.call(X[:3]), trained.embed(X[:3]), atol=1e-5)

    Gallery(trained).add("a", X[:1]).add("b", X[1:2]).save("gallery")
    answers = Gallery.load("gallery", module=Network(seed=2)).predict(X[:2])
    assert [answer.label for answer in answers] == ["a", "b"]


def test_dropout_is_new_at_each_step_and_an_nnx_loss_learns():
    class Noisy(nnx.Module):
        def __init__(self):
            self.stored, self.given = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)

        def __call__(self, x, rngs):
            return self.stored(x), self.given(x, rngs=rngs)

    class Centre(nnx.Module):
        def __init__(self):
            self.centre = nnx.Param(jnp.zeros(()))

        def __call__(self, f, step):
            lost = [x == 0 for x in f]
            shares = {"stored": lost[0], "given": lost[1], "both": lost[0] & lost[1]}
            return {"loss": (self.centre[...] - step) ** 2, **jax.tree.map(jnp.mean, shares)}

    trained = train(Noisy(), Centre(), X, steps=50, optimizer=optax.sgd(0.5))
    assert trained.loss_variables["params"]["centre"] == pytest.approx(49)
    for name, share in {"stored": 0.5, "given": 0.5, "both": 0.25}.items():
        shares = [line[name] for line in trained.history]
        assert np.mean(shares) == pytest.approx(share, abs=0.03) and len(set(shares)) > 1
    assert_allclose(trained.embed(X), [X, X])


def test_a_batch_norm_written_for_pmap_sees_the_whole_batch():
    x = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
    norm = nnx.BatchNorm(4, momentum=0.0, axis_name="batch", rngs=nnx.Rngs(0))
    trained = train(norm, lambda f: 0 * f.sum(), x, steps=1, optimizer=optax.sgd(0.1))
    assert_allclose(trained.embed(x), (x - x.mean(0)) / x.std(0), atol=1e-3)
    assert trained.to_nnx().axis_name == "batch"
