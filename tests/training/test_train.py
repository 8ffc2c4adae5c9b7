"""`train` with modules, losses and optimisers that the library has never seen."""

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
from fewshot_jax.models import MLP, LabelHScore, LogLoss
from fewshot_jax.models.convolution import with_fast_layers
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


def interrupted_once(*arguments, steps, **options):
    """`train` into "run", stopped by Ctrl-C half way and then called again."""

    def press_ctrl_c(trained):
        if not trained.history or trained.history[-1]["step"] < steps // 2:
            signal.raise_signal(signal.SIGINT)
        return 0

    options |= {"steps": steps, "out": "run", "validate_every": steps // 2}
    with pytest.raises(KeyboardInterrupt, match=f"saved at step {steps // 2}"):
        train(*arguments, validate=press_ctrl_c, **options)
    return train(*arguments, validate=lambda _: 0, **options)


def test_layers_without_a_flag_still_train_and_infer():
    module = nn.Sequential([nn.BatchNorm(momentum=0.0), nn.Dropout(0.25)])

    def dropped(f):
        return {"loss": 0 * f.sum(), "dropped": jnp.mean(f == 0)}

    trained = train(module, dropped, X, steps=50, batch_size=30)
    assert np.mean([line["dropped"] for line in trained.history]) == pytest.approx(0.25, abs=0.02)
    assert_allclose(trained.embed(X), (X - X.mean(0)) / X.std(0), atol=1e-3)


class Counting(nn.Module):
    def __call__(self, f, step):
        return counting(f, step)


def counting(f, step):
    return {"loss": 0 * f.sum(), "number": step}


@pytest.mark.parametrize("loss", [counting, Counting()])
def test_a_loss_is_told_the_step_across_a_resumption(loss):
    trained = interrupted_once(nn.Dense(1), loss, X, steps=40)
    ends = np.array([0, *(line["step"] for line in trained.history)])
    # A line holds the mean since the line before.
    assert_allclose([line["number"] for line in trained.history], (ends[:-1] + ends[1:] - 1) / 2)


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


def test_the_same_call_resumes_and_any_other_is_refused_by_name():
    def adamw(late_rate=0.05, **options):
        return optax.adamw(lambda step: jnp.where(step < 30, 0.05, late_rate), **options)

    def scaled_squares(scales):
        return lambda f, y: jnp.mean(scales * (f - y) ** 2)

    call = {"module": Stock(0.2), "loss": scaled_squares(np.linspace(1, 2, 8)[:, None])}
    call |= {"inputs": X, "labels": Y, "steps": 40, "batch_size": 8, "optimizer": adamw()}
    call |= {"sampler": lambda step: (np.arange(8) + step) % 30, "validate_every": 20}
    whole = train(**call, validate=lambda _: 0)
    resumed = interrupted_once(**call)
    call |= {"out": "run", "validate": lambda _: 0}
    for found in (resumed, train(**call)):
        chex.assert_trees_all_equal(found.variables, whole.variables)
        assert found.history == whole.history
    for name, other in [
        ("optimizer", adamw(weight_decay=2e-4)),
        ("optimizer", adamw(b2=0.99)),
        ("optimizer", adamw(late_rate=0.04)),
        ("module", Stock(0.201)),
        ("loss", scaled_squares(np.linspace(1, 2.001, 8)[:, None])),
        ("augment", lambda key, x: x + 1e-4),
        ("variables", whole.variables),
        ("sampler", lambda step: (np.arange(8) + min(step, 38)) % 30),
        ("labels", -Y),
        ("keep_best", True),
        ("seed", 1),
    ]:
        with pytest.raises(FewshotError, match=f"Cannot resume run: [^;]*`{name}`[^;]*$"):
            train(**call | {name: other})


def test_a_run_resumes_after_an_upgrade_of_jax(monkeypatch):
    def call(loss):
        return train(nn.Dense(1), loss, X, Y, steps=4, out="run")

    before = call(squares)
    monkeypatch.setattr(jax, "__version__", "99")
    # Another version traces the same mathematics as another program.
    after = call(lambda f, y: jnp.square(y - f).mean())
    chex.assert_trees_all_equal(after.variables, before.variables)
    with pytest.raises(FewshotError, match="Cannot resume"):
        call(lambda f, y: abs(y - f).mean())


def test_a_list_holds_rows_or_a_few_inputs():
    trained = train(MLP((), 1), squares, list(X), list(Y), steps=1)
    for count in (1, 2, 30):
        assert np.array_equal(trained.embed(list(X[:count])), trained.embed(X[:count]))

    class Difference(nn.Module):
        @nn.compact
        def __call__(self, pair):
            return nn.Dense(1, use_bias=False)(pair[0] - pair[1])

    assert not train(Difference(), squares, [X, X], Y, steps=1).embed([X, X]).any()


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
        ({"loss": LogLoss(3), "labels": np.arange(30) % 3 - 1}, "`labels` .* 0 to 2.* -1"),
        ({"loss": LabelHScore(3), "labels": np.arange(30) % 4}, "`labels` .* 0 to 2.* 3"),
        ({"augment": lambda key, x: jnp.concatenate([x, -x])}, "`augment` must return one row"),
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

    ours = jax.value_and_grad(total(lambda x: with_fast_layers(lambda: pooled(x))))
    assert str(jax.make_jaxpr(ours)(x)).count("select_and_scatter_add") == 1
    chex.assert_trees_all_close(jax.jit(ours)(x), jax.value_and_grad(total(pooled))(x))
