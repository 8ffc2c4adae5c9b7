"""`train` with modules, losses and optimisers that the library has never seen."""

import json
import signal
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import FewshotError, Gallery, load_model, losses, optim, train
from fewshot_jax.models import MLP, LabelHScore
from fewshot_jax.models.convolution.pooling import with_fast_pooling
from tests import support
from tests.support import glyph

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 4)).astype(np.float32)
Y = X @ np.float32([[1], [-2], [0], [3]]) + 1


def squares(f, y):
    return jnp.mean((f - y) ** 2)


class Stock(nn.Module):
    rate: float = 0.0
    activation: str = "tanh"

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(6)(x))
        x = nn.Dropout(self.rate)(getattr(nn, self.activation)(x), deterministic=not train)
        return nn.Dense(1)(x)


@pytest.mark.parametrize("rows", [28, 30, 3])
def test_steps_on_four_devices_are_those_of_a_plain_loop(rows):
    x, y = X[:rows], Y[:rows]
    variables = expected = Stock().init(jax.random.key(0), x, False)

    @jax.jit
    def plain_step(variables):
        def loss(params):
            f, stats = Stock().apply(variables | {"params": params}, x, True, mutable="batch_stats")
            return squares(f, y), stats

        grads, stats = jax.grad(loss, has_aux=True)(variables["params"])
        return {"params": optax.tree.add_scale(variables["params"], -0.1, grads), **stats}

    for _ in range(3):
        expected = plain_step(expected)
    trained = train(Stock(), squares, x, y, steps=3, optimizer=optax.sgd(0.1), variables=variables)
    chex.assert_trees_all_close(trained.variables, expected, atol=2e-5, rtol=1e-4)
    assert_allclose(trained.embed(X), Stock().apply(expected, X, False), atol=1e-4)
    assert not list(Path().iterdir())


def with_noise():
    def jitter(key, x):
        return x + 0.3 * jax.random.normal(key, x.shape)

    options = {"steps": 5, "batch_size": 10, "optimizer": optax.sgd(0.1), "augment": jitter}
    return train(Stock(0.3), squares, X, Y, **options).embed(X).ravel().tolist()


def test_dropout_and_augmentation_do_not_depend_on_the_devices():
    code = "from tests.training.test_train import *; print(with_noise())"
    alone = json.loads(support.python(code, JAX_NUM_CPU_DEVICES="1"))
    assert_allclose(with_noise(), alone, atol=1e-4)


def test_layers_without_a_flag_still_train_and_infer():
    module = nn.Sequential([nn.BatchNorm(momentum=0.0), nn.Dropout(0.25)])

    def dropped(f):
        return {"loss": 0 * f.sum(), "dropped": jnp.mean(f == 0)}

    trained = train(module, dropped, X, steps=50, batch_size=30)
    assert np.mean([line["dropped"] for line in trained.history]) == pytest.approx(0.25, abs=0.02)
    assert_allclose(trained.embed(X), (X - X.mean(0)) / X.std(0), atol=1e-3)


def test_a_line_search_reaches_least_squares():
    y = Y + RNG.normal(size=Y.shape).astype("f")
    trained = train(nn.Dense(1), squares, X, y, steps=15, optimizer=optax.lbfgs())
    expected = np.linalg.lstsq(np.c_[X, np.ones(30)], y)[0]
    found = trained.variables["params"]
    assert_allclose(np.r_[found["kernel"], found["bias"][None]], expected, atol=2e-3)


class Words(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        chex.assert_type([inputs["tokens"], inputs["mask"]], [jnp.int32, bool])
        table = self.param("anything", nn.initializers.normal(0.1), (8, 4))
        self.sow("intermediates", "table", table)
        return (table[inputs["tokens"]] * inputs["mask"][..., None]).sum(1)


def test_pytrees_text_labels_a_learned_loss_and_muon():
    tokens = RNG.integers(0, 8, (96, 3))
    inputs = {"tokens": tokens, "mask": np.tile([True, False, False], (96, 1))}
    labels = np.array(["low", "middle", "high"])[tokens[:, 0] // 3]
    trained = train(Words(), LabelHScore(3), inputs, labels, steps=400, optimizer=optim.muon(0.02))
    assert trained.history[-1]["loss"] < -0.9  # Three classes allow −1.
    assert trained.loss_variables["params"]["table"].shape == (3, 4)
    trained.save("words")
    assert_allclose(load_model("words", Words()).embed(inputs), trained.embed(inputs))


def test_batches_by_class_validation_and_one_trace():
    labels, scores = (np.arange(30) // 5) << 40, iter([1, 3, 2, np.nan])

    @chex.assert_max_traces(n=2)  # To learn its outputs, and in the step.
    def loss(f, labels):
        classmates = (labels[:, None] == labels).sum(1).mean()
        return {"loss": losses.triplet_loss(f, labels), "classmates": classmates}

    seen = []

    def validate(trained):
        seen.append(trained.embed(X))
        return next(scores)

    options = {
        "examples_per_class": 3,
        "validate": validate,
        "validate_every": 7,
        "keep_best": True,
    }
    trained = train(MLP((8,), 2), loss, X, labels, steps=25, batch_size=12, **options)
    assert {line["classmates"] for line in trained.history} == {3}
    assert [line["step"] for line in trained.history if "validation" in line] == [7, 14, 21, 25]
    assert np.array_equal(trained.embed(X), seen[1])


def test_the_same_call_resumes_and_another_is_refused():
    def call(out, stop=False, rate=0.05, y=Y):
        def validate(trained):
            if stop and trained.history:
                signal.raise_signal(signal.SIGINT)
            return 0

        options = {"validate": validate, "validate_every": 10, "optimizer": optax.adam(rate)}
        return train(Stock(0.2), squares, X, y, steps=40, batch_size=8, out=out, **options)

    whole = call(None)
    with pytest.raises(KeyboardInterrupt, match="saved at step 20"):
        call("run", stop=True)
    for _ in range(2):
        resumed = call("run")
        chex.assert_trees_all_equal(resumed.variables, whole.variables)
        assert resumed.history == whole.history
    for change in ({"rate": 0.1}, {"y": -Y}):
        with pytest.raises(FewshotError, match="Cannot resume"):
            call("run", **change)


def test_an_own_module_is_saved_and_must_be_supplied_again():
    trained = train(Stock(), squares, X, Y, steps=2)
    trained.save("model")
    assert np.array_equal(load_model("model", Stock()).embed(X), trained.embed(X))
    with pytest.raises(FewshotError, match="your own module, Stock"):
        load_model("model")
    for other in (Stock(activation="relu"), nn.Dense(1)):
        with pytest.raises(FewshotError, match="another Stock"):
            load_model("model", other)


class Flat(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8)(1 - x.reshape(len(x), -1))


@pytest.mark.parametrize("module", [Flat(), MLP((32,), 8)])
def test_a_trained_module_serves_a_gallery_of_files_or_arrays(module, fewshot):
    small = [glyph(c, hand, side=64, pen=8).reduce(4) for c in range(4) for hand in range(6)]
    x, labels = np.stack(small) / 255, np.arange(24) // 6
    trained = train(module, losses.supervised_contrastive_loss, x, labels, steps=100)
    for label in range(4):
        Path(f"in/{label}").mkdir(parents=True)
        for hand in range(3):
            glyph(label, hand, side=64, pen=8).save(f"in/{label}/{hand}.png")
    Gallery(trained).add_folder("in").save("g")
    gallery = Gallery.load("g", module=module if isinstance(module, Flat) else None)
    assert [int(each.label) for each in gallery.predict(x)] == list(labels)
    assert gallery.predict(["in/2/0.png"])[0].label == "2" and "2/0.png" in gallery.names
    assert ("your own module" in fewshot("list g").err) == isinstance(module, Flat)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"module": nn.Dense}, "an instance of a Flax"),
        ({"labels": Y[:5]}, r"`labels` has shapes \[\(5, 1\)\], and needs 30 rows"),
        ({"inputs": (X, X[:3])}, "the same number of rows"),
        ({"inputs": ["a"] * 30}, "must hold numbers"),
        ({"inputs": X * np.nan}, "NaN"),
        ({"loss": lambda f, y: f - y}, "must return a scalar"),
        ({"steps": 0}, "`steps` must be"),
        ({"examples_per_class": 2}, r"`labels` of shape \(rows,\)"),
        ({"examples_per_class": 3, "labels": np.arange(30) % 2}, "of `examples_per_class` 3"),
        ({"variables": {"params": {}}}, "names and shapes"),
    ],
)
def test_bad_arguments_are_named_and_leave_nothing(change, message):
    given = {"module": nn.Dense(1), "loss": squares, "inputs": X, "labels": Y, "steps": 2}
    with pytest.raises(FewshotError, match=message):
        train(**given | change, out="run")
    assert not list(Path().iterdir())


def test_stock_pooling_is_replaced_with_the_same_values_and_gradients():
    x = np.random.default_rng(0).integers(0, 3, (3, 7, 9, 2)).astype(np.float32)

    def pooled(x):
        return {"fast": nn.max_pool(x, (2, 2), (2, 2)), "other": nn.max_pool(x, (3, 3), (2, 2))}

    def total(function):
        return lambda x: sum((y**2).sum() for y in jax.tree.leaves(function(x)))

    ours = jax.value_and_grad(total(lambda x: with_fast_pooling(lambda: pooled(x))))
    assert str(jax.make_jaxpr(ours)(x)).count("select_and_scatter_add") == 1
    chex.assert_trees_all_close(jax.jit(ours)(x), jax.value_and_grad(total(pooled))(x))
