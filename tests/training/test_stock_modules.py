"""`train` with the rest of what Flax and Optax offer: other layers, transforms, types and NNX."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from fewshot_jax import FewshotError, Gallery, load_model, train
from fewshot_jax.models import FastConv, LogLoss
from tests import support
from tests.training.test_train import Stock, X, Y, interrupted_once, squares

SEQUENCES = np.random.default_rng(1).normal(size=(30, 8, 3)).astype(np.float32)
IMAGES = np.random.default_rng(2).normal(size=(30, 6, 6, 1)).astype(np.float32)


class Normalised(nn.Module):
    """Batch norm with a mask, on time-major inputs, and over named axes."""

    @nn.compact
    def __call__(self, x, train):
        hidden, stored = nn.Dense(4, use_bias=False)(x), not train
        masked = nn.BatchNorm(stored)(hidden, mask=x[..., :1] > 0)
        time_major = nn.BatchNorm(stored)(hidden.swapaxes(0, 1)).swapaxes(0, 1)
        shared = {"params": None, "batch_stats": None}
        each_time = nn.vmap(nn.BatchNorm, shared, {"params": False}, 1, 1, axis_name="time")
        over_time = each_time(stored, axis_name="time")(hidden)
        for_pmap = nn.BatchNorm(stored, axis_name="batch")(hidden)
        return nn.Dense(1)(jnp.tanh(masked + time_major + over_time + for_pmap).mean(1))


class Convolutions(nn.Module):
    """Stock and fast convolutions, and a forward-mode derivative through one."""

    @nn.compact
    def __call__(self, x, train):
        layer = nn.Conv(6, (3, 3))
        layer(x)
        y, slope = nn.jvp(lambda layer, x: jnp.tanh(layer(x)), layer, (x,), (x * x,), {})
        y = nn.max_pool(nn.remat(nn.Conv)(5, (3, 3))(y + slope), (2, 2), (2, 2))
        return nn.Dense(1)(jnp.tanh(FastConv(2, (2, 2))(y)).reshape(len(x), -1))


@pytest.mark.parametrize(
    ("module", "x", "rows"),
    [
        (Normalised(), SEQUENCES, 30),
        (Convolutions(), IMAGES, 30),
        (Stock(), X, 28),
        (Stock(), X, 3),
    ],
)
def test_steps_on_four_devices_are_those_of_a_plain_loop(module, x, rows):
    x, y = x[:rows], Y[:rows]
    variables = expected = jax.jit(lambda: module.init(jax.random.key(0), x, False))()

    def plain_step(variables):
        def loss(params):
            f, stats = module.apply(variables | {"params": params}, x, True, mutable="batch_stats")
            return squares(f, y), stats

        grads, stats = jax.grad(loss, has_aux=True)(variables["params"])
        return {"params": optax.tree.add_scale(variables["params"], -0.01, grads), **stats}

    on_one_device = jax.jit(jax.vmap(plain_step, None, None, "batch", axis_size=1))
    for _ in range(3):
        expected = on_one_device(expected)
    trained = train(module, squares, x, y, steps=3, optimizer=optax.sgd(0.01), variables=variables)
    chex.assert_trees_all_close(trained.variables, expected, atol=2e-5, rtol=1e-4)
    assert_allclose(
        trained.embed(x), jax.jit(lambda: module.apply(expected, x, False))(), atol=1e-4
    )
    assert not list(Path().iterdir())


class Cell(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        return jnp.tanh(carry + nn.Dropout(0.5)(nn.Dense(4)(x))), None


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        streams = {"params": False, "dropout": True}
        cell = nn.scan(Cell, variable_broadcast="params", split_rngs=streams, in_axes=1)()
        hidden, _ = cell(jnp.zeros((len(x), 4)), x)
        if train:
            hidden += jax.random.normal(self.make_rng("own"), hidden.shape)
        return nn.Dense(1)(nn.Dropout(0.3)(hidden))


def with_noise(out="run"):
    def jitter(key, x):
        return x + 0.3 * jax.random.normal(key, x.shape)

    options = {"steps": 5, "batch_size": 10, "optimizer": optax.sgd(0.1), "augment": jitter}
    trained = train(Noisy(), squares, SEQUENCES, Y, out=out, **options)
    return trained.embed(SEQUENCES).ravel().tolist()


def test_no_noise_depends_on_the_devices_and_one_device_knows_the_run_of_four():
    code = (
        "import shutil; from tests.training.test_stock_modules import *; "
        "reopened = with_noise(); shutil.rmtree('run'); print([reopened, with_noise()])"
    )
    on_four = with_noise()
    for alone in json.loads(support.python(code, JAX_NUM_CPU_DEVICES="1")):
        assert_allclose(on_four, alone, atol=1e-4)


def test_two_hosts_give_the_result_of_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def host(number):
        code = (
            f"import jax; jax.distributed.initialize({address!r}, 2, {number}, "
            f"coordinator_bind_address={address!r}, cluster_detection_method='deactivate'); "
            "from tests.training.test_stock_modules import *; print(with_noise(None))"
        )
        return json.loads(support.python(code, JAX_NUM_CPU_DEVICES="2").splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        assert_allclose(list(pool.map(host, range(2))), [with_noise(None)] * 2, atol=1e-4)


def test_an_accelerators_program_gives_the_same_result(as_on_an_accelerator):
    expected = with_noise(None)
    as_on_an_accelerator()
    assert_allclose(with_noise(None), expected, atol=1e-4)


@pytest.mark.parametrize(
    "transformed",
    [
        nn.remat(Stock, static_argnums=(2,)),
        nn.jit(Stock, static_argnums=(2,)),
        nn.jit(Stock, static_argnames="train"),
    ],
)
def test_a_transformed_module_gets_its_static_switch(transformed):
    for _ in range(2):  # The second finds the first's traces in Flax's cache.
        trained = train(transformed(0.2), squares, X, Y, steps=20, optimizer=optax.sgd(0.05))
    assert trained.history[-1]["loss"] < trained.history[0]["loss"]
    assert_allclose(trained.embed(X), Stock().apply(trained.variables, X, False), atol=1e-5)


def test_bfloat16_partitioned_weights_and_a_noisy_optimizer_resume_and_are_saved():
    boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    module = nn.Dense(1, param_dtype=jnp.bfloat16, kernel_init=boxed)
    options = {
        "optimizer": optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(0.1)),
        "variables": module.init(jax.random.key(0), X),
    }
    whole = train(module, squares, X, Y, steps=40, **options)
    resumed = interrupted_once(module, squares, X, Y, steps=40, **options)
    chex.assert_trees_all_equal(resumed.variables, whole.variables)
    resumed.save("model")
    assert np.array_equal(load_model("model", module).embed(X), whole.embed(X))


def test_a_batch_that_the_optimizer_skips_leaves_no_trace():
    x = X.copy()
    x[29] = np.nan
    good, bad = np.arange(8), np.arange(22, 30)
    optimizer = optax.apply_if_finite(optax.adam(0.1), 50)

    def run(batches):
        options = {"steps": len(batches), "batch_size": 8, "sampler": batches.__getitem__}
        return train(Stock(), squares, x, Y, optimizer=optimizer, **options)

    clean, found = run([good] * 3), run([good, bad, good, good] + [bad] * 20)
    chex.assert_trees_all_equal(found.variables, clean.variables)
    assert found.history[0]["loss"] == clean.history[0]["loss"]
    with pytest.raises(FewshotError, match="no longer finite"):
        run([bad] * 60)


class Centred(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(x - x.mean(0))


class AlwaysNoisy(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(x + jax.random.normal(self.make_rng("noise"), x.shape))


@pytest.mark.parametrize("module", [Centred(), AlwaysNoisy()])
def test_a_module_whose_embedding_depends_on_the_batch_is_refused(module):
    with pytest.raises(FewshotError, match="depends on the other rows"):
        train(module, squares, X, Y, steps=10**6)


def test_an_nnx_module_trains_and_infers_in_their_own_modes():

    class Network(nnx.Module):
        def __init__(self, rngs):
            norm = nnx.BatchNorm(4, momentum=0.0, axis_name="batch", rngs=rngs)
            self.layers = nnx.Sequential(norm, nnx.Dropout(0.25, rngs=rngs))

        def __call__(self, x, train):
            return self.layers(x) * (1 if train else 2)

    def dropped(f):
        return {"loss": 0 * f.sum(), "dropped": jnp.mean(f == 0)}

    module = nnx.bridge.to_linen(Network)
    trained = interrupted_once(module, dropped, X, steps=40)
    shares = [line["dropped"] for line in trained.history]
    assert np.mean(shares) == pytest.approx(0.25, abs=0.03) and len(set(shares)) > 1
    trained.save("model")
    for model in (trained, load_model("model", module)):
        assert_allclose(model.embed(X[:3]), 2 * (X[:3] - X.mean(0)) / X.std(0), atol=1e-3)
    Gallery(trained).add("a", np.stack([X[0], 1.01 * X[0]])).add("b", X[1:2]).save("gallery")
    answers = Gallery.load("gallery", module=module).predict(X[:2])
    assert [answer.label for answer in answers] == ["a", "b"]


@pytest.mark.parametrize("label", [-1, 3])
def test_a_traced_label_outside_the_classes_trains_none_of_them(label):
    variables = LogLoss(3).init(jax.random.key(0), X[:1], np.array([0]))
    value, grads = jax.jit(jax.value_and_grad(LogLoss(3).apply))(
        variables, X[:1], np.array([label])
    )
    assert np.isnan(value) and optax.tree.norm(grads) == 0
