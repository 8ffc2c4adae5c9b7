"""This library's side of the benchmark, through the functions that its commands call."""

import itertools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from experiments.bench import worker
from fewshot_jax import Gallery, load_model, losses
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.evaluation.embeddings import evaluate
from fewshot_jax.recipes import tasks
from fewshot_jax.recipes.settings import MCRRecipe
from fewshot_jax.training import devices
from fewshot_jax.training.feed import feed
from fewshot_jax.training.task import Task


def _data(side: int, count: int, classes: int) -> Dataset:
    return Dataset.named(worker.pixels(count, side), np.arange(count) % classes)


def _time_steps(task: Task, dispatches: int) -> dict[str, Any]:
    length, (state, take_steps) = task.steps_a_dispatch, task.compiled()
    state = devices.replicate(state)
    inputs = feed(task, [range(i * length, (i + 1) * length) for i in range(10_000)], length)

    def work() -> None:
        nonlocal state
        for each in itertools.islice(inputs, dispatches):
            state, loss = take_steps(state, *each)
        loss.block_until_ready()

    return worker.timed(work, dispatches * length)


def step(name: str, **changes: Any) -> dict[str, Any]:
    recipe = worker.recipe(name, **changes)
    if isinstance(recipe, MCRRecipe):
        task = tasks.classifier_task(recipe, "hscore", _data(recipe.preprocessing.size, 6400, 10))
    else:
        task = tasks.siamese_task(recipe, _data(recipe.preprocessing.size, 1280, worker.CLASSES))
    return _time_steps(task, 1 if name == "koch" else 2)


def stream(count: int, streamed: bool) -> dict[str, Any]:
    from experiments.bench import noise_builder  # noqa: F401  (importing registers it)
    from fewshot_jax.data.sources import open_source
    from fewshot_jax.recipes import MCR

    recipe = MCR["fast"].updated(framing="pixels")
    data = open_source(f"tfds:fewshot_noise/n{count}").load("train", recipe.preprocessing, streamed)
    return _time_steps(tasks.classifier_task(recipe, "hscore", data), 5)


def embed(count: int) -> dict[str, Any]:
    model = replace(load_model(), views=1)
    images = worker.pixels(count, model.preprocessing.size)
    return worker.timed(lambda: model.embed_prepared(images))


def episodes() -> dict[str, Any]:
    model = replace(load_model(), views=1)
    data = _data(model.preprocessing.size, worker.TRIAL_IMAGES, worker.CLASSES)

    def work() -> Any:
        embeddings = model.embed_prepared(data.images)
        return evaluate(embeddings, data.labels, episodes=500, compare=model.compare).summary

    return worker.timed(work)


def gallery(path: str, classes: int, job: str) -> dict[str, Any]:
    """One job on a gallery of vectors with ten examples a class. Timed from outside."""
    rng = np.random.default_rng(int(job == "enrol"))

    def examples(count: int = 10) -> np.ndarray:
        return 2 * rng.standard_normal(1536, "f") + rng.standard_normal((count, 1536), "f")

    if job == "enrol":
        made = Gallery.from_embeddings(examples(), [0] * 10)
        for label in range(1, classes):
            made.add(label, examples())
        made.save(path, overwrite=True)
    elif job == "add a class":
        with Gallery.updating(path) as opened:
            opened.add(classes, examples())
    else:
        Gallery.load(path).predict(examples(1 if job == "predict 1" else 1000))
    return {}


def official(model: str) -> dict[str, Any]:
    from experiments.oneshot import measures

    return {"value": measures.official(load_model(model))["mean"]}


LOSSES = {
    "H-score": lambda f, g, y: losses.hscore(f, g, center=True),
    "supervised contrastive": lambda f, g, y: losses.supervised_contrastive_loss(f, y),
    "contrastive": lambda f, g, y: losses.all_pairs_contrastive_loss(losses.normalize(f), y),
    "triplet, hard": lambda f, g, y: losses.triplet_loss(losses.normalize(f), y),
    "triplet, semi-hard": lambda f, g, y: losses.triplet_loss(
        losses.normalize(f), y, mining="semihard"
    ),
    "cosine softmax": lambda f, g, y: losses.cosine_softmax_loss(f, y, g[: len(g) // 4]),
}


def loss(name: str, rows: int, width: int) -> dict[str, Any]:
    inputs = jax.device_put(worker.loss_inputs(rows, width))
    learned = (0, 1) if name in ("H-score", "cosine softmax") else 0
    both = jax.jit(jax.value_and_grad(LOSSES[name], learned))
    return worker.timed(lambda: float(jax.block_until_ready(both(*inputs))[0]))


if __name__ == "__main__":
    worker.serve(
        {work.__name__: work for work in (step, stream, embed, episodes, gallery, official, loss)}
    )
