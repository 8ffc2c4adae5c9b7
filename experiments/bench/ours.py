"""This library's side of the benchmark, through the functions that its commands call."""

import itertools
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from experiments.bench import worker
from fewshot_jax import Gallery, load_model, losses, optim, train
from fewshot_jax._runtime import fusion
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.evaluation.embeddings import evaluate
from fewshot_jax.recipes import tasks
from fewshot_jax.recipes.settings import MCRRecipe
from fewshot_jax.training import devices
from fewshot_jax.training.task import Task, feed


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


def _task(name: str, **changes: Any) -> Task:
    recipe = worker.recipe(name, **changes)
    if isinstance(recipe, MCRRecipe):
        return tasks.classifier_task(recipe, "hscore", _data(recipe.preprocessing.size, 6400, 10))
    return tasks.siamese_task(recipe, _data(recipe.preprocessing.size, 1280, worker.CLASSES))


def step(name: str, fences: bool = True, **changes: Any) -> dict[str, Any]:
    if not fences:
        vars(fusion)["backend"] = SimpleNamespace(is_cpu=lambda: False)
    return _time_steps(_task(name, **changes), 1 if name == "koch" else 2)


def _between_validations(every: int, *arguments: Any, **options: Any) -> dict[str, Any]:
    """Seconds a step in a whole call of `train`, whose validation calls mark the time."""
    marks = []

    def mark(_: Any) -> float:
        marks.append(time.perf_counter())
        return 0

    train(*arguments, **options, validate=mark, validate_every=every, progress=False)
    return {"seconds": (np.diff(marks) / every).tolist()}


def loop(name: str) -> dict[str, Any]:
    """With all that the hosts of a cluster exchange, and the same steps on each."""
    return _between_validations(30, **_task(name, steps=150)._asdict())


class StockCNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in (32, 64, 128):
            x = nn.relu(nn.BatchNorm()(nn.Conv(channels, (3, 3))(x)))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


def own(name: str) -> dict[str, Any]:
    """`train` on stock Flax layers."""
    shape, size = worker.OWN_NETWORKS[name]
    width = 1024 if name == "wide MLP" else 256
    layers: Any = [nn.Dense(width), nn.relu, nn.Dense(width), nn.relu, nn.Dense(10)]
    module, every = (StockCNN(), 10) if name == "CNN" else (nn.Sequential(layers), 25_600 // size)

    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    steps = every * (6 if name == "CNN" else 12 if name == "wide MLP" else 50)
    rows = worker.labelled_rows(shape)
    return _between_validations(every, module, loss, *rows, steps=steps, batch_size=size)


def halves(data: str, seed: int) -> dict[str, Any]:
    """On the pixels alone, for enough steps to pass cca-zoo on held-out training digits."""
    from experiments.pairs.halves import Halves, whitened_hscore

    training, test = (np.load(data)[split][..., 0] for split in ("train", "test"))
    network, steps = Halves((256, 256, 256), 80, levels=False), 700
    optimizer = optax.adamw(optim.warmup_and_decay(1e-2, steps, 0.05), b2=0.99, weight_decay=0.2)
    options: Any = {"batch_size": 512, "optimizer": optimizer, "seed": seed, "progress": False}
    trained, seconds = worker.once(
        lambda: train(network, whitened_hscore, training, steps=steps, **options)
    )
    total = worker.correlation_sum(trained.embed(training), trained.embed(test))
    return {"seconds": seconds, "value": total}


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
    "ArcFace": lambda f, g, y: losses.arcface_loss(f, y, g[: len(g) // 4]),
    "Proxy-Anchor": lambda f, g, y: losses.proxy_anchor_loss(f, y, g[: len(g) // 4]),
    "Multi-Similarity": lambda f, g, y: losses.multi_similarity_loss(f, y),
}


def loss(name: str, rows: int, width: int) -> dict[str, Any]:
    inputs = jax.device_put(worker.loss_inputs(rows, width))
    learned = (0, 1) if name in ("H-score", "cosine softmax", "ArcFace", "Proxy-Anchor") else 0
    both = jax.jit(jax.value_and_grad(LOSSES[name], learned))
    return worker.timed(lambda: float(jax.block_until_ready(both(*inputs))[0]))


if __name__ == "__main__":
    works = step, loop, own, halves, stream, embed, episodes, gallery, official, loss
    worker.serve({work.__name__: work for work in works})
