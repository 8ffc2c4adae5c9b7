"""The programs that an accelerator is given, lowered and run on CPU devices."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import load_model, recipes, train
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.embedding import batches
from fewshot_jax.models import MLP
from fewshot_jax.recipes import tasks
from fewshot_jax.training import devices, loop
from fewshot_jax.training.task import feed

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 1), np.uint8)
BATCH_FIRST = "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"


def test_a_step_convolves_batch_first_in_a_loop_of_exactly_its_steps(as_on_an_accelerator):
    as_on_an_accelerator()
    recipe = recipes.MCR["fast"].updated(layers=("6x3p", "5x3"), size=32, batch_size=8)
    task = tasks.classifier_task(recipe, "hscore", Dataset.named(IMAGES, np.arange(40) % 4))
    state, take_steps = task.compiled()
    [(shared, streamed)] = feed(task, [range(7)], task.steps_a_dispatch)
    assert shared[1].shape == (7, 6, 8) and shared[1][:, 2].all()
    text = take_steps.lower(devices.replicate(state), shared, streamed).as_text()
    assert text.count(BATCH_FIRST) == 2
    assert not re.search(r"\[0, 1, b, f\]x\[0, 1, i, o\]|inlineable|stablehlo.case", text)


@pytest.mark.parametrize(("every", "most"), [(40, 10), (120, 10), (67, 18)])
def test_validation_does_not_break_dispatches_into_steps(as_on_an_accelerator, every, most):
    as_on_an_accelerator()
    spans = loop._Spans(0, 400 // every * every, 50, [every])
    assert len(spans) <= most and len({len(span) for span in spans} - {1}) == 1
    assert {span.stop for span in spans} >= set(range(every, 400, every))
    resumed = loop._Spans(7, 400, 50, [every, 90])
    assert [step for span in resumed for step in span] == list(range(7, 400))


def test_inference_is_in_large_batches_at_the_default_precision(as_on_an_accelerator):
    expected = load_model().embed_prepared(IMAGES[:2])
    as_on_an_accelerator()
    model = load_model()
    weights = model.weights_on(jax.devices()[0])
    text = batches.embed_pixels.lower(model.network, 8, True, weights, IMAGES).as_text()
    assert text.count(BATCH_FIRST) == 5
    assert sum("HIGHEST" in line for line in text.splitlines()) == 1  # the whitening
    assert batches.sizes_for_images(32, 1)[-1] == 3072
    assert "ready" not in weights[0]
    assert_allclose(model.embed_prepared(IMAGES[:2]), expected, atol=1e-4)


def test_validation_leaves_the_weights_on_the_device(as_on_an_accelerator):
    as_on_an_accelerator()
    x, seen = np.linspace(-1, 1, 16)[:, None], []

    def validate(trained):
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trained.variables))
        seen.append(trained.embed(x))
        return -abs(len(seen) - 2)

    options = {"steps": 12, "validate_every": 3, "validate": validate, "keep_best": True}
    trained = train(MLP((4,), 1), lambda f, y: ((f - y) ** 2).mean(), x, x, **options)
    assert len(seen) == 4 and not np.allclose(seen[1], seen[3])
    assert_allclose(trained.embed(x), seen[1])  # The second outlived the later steps.
