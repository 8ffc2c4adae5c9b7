"""`train-mcr` on the grocery sample: the frozen backbone, and its last blocks tuned."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from experiments import dependence
from experiments.lab import Lab, Outputs, Record, accuracy
from experiments.photos import samples
from fewshot_jax import load_model, recipes
from fewshot_jax.data.sources import open_source
from fewshot_jax.evaluation.trials import proportion
from fewshot_jax.evaluation.verification import calibration_error
from fewshot_jax.recipes import job
from fewshot_jax.recipes.settings import BackboneClassifier
from fewshot_jax.reporting.tables import LOSS_NAMES, Table
from fewshot_jax.training.settings import RunOptions

SEEDS = {"frozen": 1, "finetune": 1}


def measure(recipe: BackboneClassifier) -> Record:
    source = open_source(samples.folder("grocery"))
    found: Record = {}
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        job.run(recipe, source, RunOptions(Path(folder), report=False))
        found["seconds"] = time.process_time() - began
        for loss, name in job.file_names(recipe).items():
            model = load_model(Path(folder, name))
            test = source.load("test", model.preprocessing)
            probabilities = model.probabilities(model.embed_prepared(test.images))
            right = probabilities.argmax(1) == test.labels
            found[loss] = {
                "all": proportion(right)._asdict(),
                "odd": proportion(right[test.labels % 2 == 1])._asdict(),
                "calibration_error": calibration_error(probabilities.max(1), right),
            }
    return found


def behaviour(recipe: BackboneClassifier) -> list[float]:
    """Each model's class scores after a toy run on twelve coloured patterns."""
    rng = np.random.default_rng(0)
    patterns = rng.uniform(0, 160, (3, 1, 4, 4, 3)) + rng.uniform(0, 95, (3, 4, 4, 4, 3))
    images = patterns.reshape(12, 4, 4, 3).repeat(24, 1).repeat(24, 2).astype(np.uint8)
    toy = recipe.updated(steps=2, batch_size=6, precision="float32", seed=0)
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(data := Path(scratch, "toy.npz"), images=images, labels=np.arange(12) // 4)
        dependence.train(toy, data, Path(scratch, "run"))
        models = [load_model(Path(scratch, "run", name)) for name in job.file_names(toy).values()]
    return np.ravel([model.class_scores(model.embed(images[:1])) for model in models]).tolist()


def build(lab: Lab) -> Outputs:
    lab = lab if samples.available() and not lab.smoke else lab.without_running()
    rows = []
    for name, seeds in SEEDS.items():
        each = [recipes.BACKBONE_MCR[name].updated(seed=seed) for seed in range(seeds)]
        stored = (
            lab.stored(
                f"grocery-{name}-seed{r.seed}",
                r.flat(),
                partial(measure, r),
                partial(behaviour, r),
                dependence.defaults(r),
            )
            for r in each
        )
        runs = [run for run in stored if run]
        seconds = f"{np.mean([run['seconds'] for run in runs]):.0f}" if runs else ""
        for loss, title in LOSS_NAMES.items() if runs else ():
            error = np.mean([run[loss]["calibration_error"] for run in runs])
            rows.append(
                [
                    f"`{name}`",
                    title,
                    *(accuracy(runs, loss, part) for part in ("all", "odd")),
                    f"{error:.3f}",
                    seconds,
                ]
            )
    header = [
        "recipe",
        "loss",
        "all 81 classes",
        "40 classes not used for tuning",
        "calibration error",
        "CPU seconds, for both",
    ]
    return {"photos-training": Table("", header, rows)} if rows else {}
