"""The step, the loop and both training commands."""

import json

import jax
import numpy as np
from numpy.testing import assert_allclose

from fewshot_jax import load_model, recipes
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.samplers import Batch
from fewshot_jax.recipes import tasks
from fewshot_jax.training import devices, step
from fewshot_jax.training.task import feed
from tests import support
from tests.support import TINY

DATA = Dataset.named(
    np.random.default_rng(0).integers(0, 256, (103, 8, 8, 1), np.uint8), np.arange(103) % 4
)
SMALL = {"layers": ("6x3p",), "size": 8, "features": 5, "hidden": 0, "dropout": 0.25}


def whole_batch_results():
    """Loss, gradients and batch statistics, with a partial batch that no device count divides."""
    hscore = tasks.classifier_task(
        recipes.MCR["fast"].updated(**SMALL, batch_size=75), "hscore", DATA
    )
    by_class = np.argsort(DATA.labels, kind="stable")[[0, 1, 26, 27, 52, 53, 78, 79]]
    ones = np.ones(8, int)
    one_class_a_shard = hscore._replace(
        batch_size=8,
        sampler=lambda _: Batch(by_class, DATA.labels[by_class], ones, by_class + 1, 0 * ones),
    )
    supcon = tasks.siamese_task(
        recipes.SIAMESE["fast"].updated(**SMALL, batch_size=10, loss="supcon"), DATA
    )
    found = []
    for task in (hscore, one_class_a_shard, supcon):

        def on_device(weights, shared, pixels, task=task):
            batch = Batch(*shared[1][0])
            loss = step.objective(task.method, weights, batch, pixels[0], shared[2][0])
            grads, (after, metrics) = jax.grad(loss, has_aux=True)(weights.trained)
            return grads, after.batch_stats, metrics

        weights = task.compiled()[0].weights
        mapped = jax.pmap(on_device, devices.AXIS, in_axes=(None, None, 0))
        leaves = jax.tree.leaves(mapped(weights, *next(feed(task, [range(1, 2)], 1))))
        by_device = np.concatenate([np.reshape(x, (jax.device_count(), -1)) for x in leaves], 1)
        assert (by_device == by_device[0]).all(), "an unmapped output differs between devices"
        found += by_device[0].tolist()
    return found


def test_one_two_and_four_devices_agree():
    on_four = whole_batch_results()
    assert jax.device_count() == 4 and np.abs(on_four).max() > 0.1
    code = "from tests.training.test_training import *; print(whole_batch_results())"
    for count in "12":
        assert_allclose(
            json.loads(support.python(code, JAX_NUM_CPU_DEVICES=count)),
            on_four,
            atol=1e-4,
            rtol=2e-4,
        )


def test_padding_does_not_count():
    found = []
    for size in (103, 128):
        task = tasks.classifier_task(
            recipes.MCR["paper"].updated(**SMALL, batch_size=size), "hscore", DATA
        )
        state, take_step = task.compiled()
        found.append(take_step(devices.replicate(state), *next(feed(task, [range(1)], 1)))[1])
    assert_allclose(*found, rtol=1e-5)


def test_the_first_koch_step_already_moves_the_encoder():
    recipe = recipes.SIAMESE["koch"].updated(**SMALL, batch_size=8, conv_penalty=0, dense_penalty=0)
    task = tasks.siamese_task(recipe, DATA)
    before, take_step = task.compiled()
    after, _ = take_step(devices.replicate(before), *next(feed(task, [range(1)], 1)))
    kernels = (state.weights.encoder["conv1"]["kernel"] for state in (before, after))
    assert not np.array_equal(*kernels)


def weights_of(folder):
    """Compare runs with --no-center: centred, the last bias has only rounding for a gradient."""
    return np.concatenate([x.ravel() for x in jax.tree.leaves(load_model(folder).variables)])


def test_streaming_and_many_steps_a_dispatch_change_nothing(fewshot, glyphs, as_on_an_accelerator):
    command = ("train-mcr --loss hscore --no-center --no-report --steps 7 --dataset", glyphs, TINY)
    fewshot(*command, "--out plain")
    fewshot(*command, "--out streamed --stream")
    fewshot(*command, "--out cut --checkpoint-every 1")
    as_on_an_accelerator()
    fewshot(*command, "--out scanned")
    fewshot(*command, "--out both --stream")
    assert_allclose(weights_of("streamed"), weights_of("plain"), atol=1e-6)
    assert np.array_equal(weights_of("cut"), weights_of("plain"))
    for folder in ("scanned", "both"):
        assert_allclose(weights_of(folder), weights_of("plain"), atol=1e-4)
