"""The nested H-score's spectrum, and accuracy against the number of leading features kept."""

from pathlib import Path

import numpy as np

from experiments.lab import Lab, Outputs, Record, over_seeds
from experiments.mcr.sweep import RECIPE
from fewshot_jax import load_model, losses, mcr
from fewshot_jax.data.sources import open_source
from fewshot_jax.reporting.plots import Panel, line_plot

KEPT = range(1, 13)


def truncate(folder: Path) -> Record:
    model = load_model(folder)
    train, test = (open_source("mnist").load(s, model.preprocessing) for s in ("train", "test"))
    f, labels, test_f = (
        model.embed(train.images[:10_000]),
        train.labels[:10_000],
        model.embed(test.images),
    )
    g = model.head_arrays["g"][labels]
    scores = [0, *(float(losses.hscore(f[:, :k], g[:, :k], center=True)) for k in KEPT)]
    found = {}
    for k in KEPT:
        answers = mcr.posterior(test_f[:, :k], mcr.best_g(f[:, :k], labels, shrinkage=0)).argmax(1)
        found[f"accuracy {k}"] = {"mean": float(np.mean(answers == test.labels))}
        found[f"gain {k}"] = {"mean": 2 * (scores[k] - scores[k - 1]) / 100}  # Plots scale by 100.
    return found


def build(lab: Lab) -> Outputs:
    recipe = RECIPE.updated(loss="hscore", features=len(KEPT), label_table="learned", steps=938)
    runs = {
        name: lab.seeds(
            f"spectrum-{name}", 3, recipe.updated(nested=name == "nested"), "mnist", truncate
        )
        for name in ("nested", "plain")
    }

    def panel(key: str, x_label: str, y_label: str) -> Panel:
        lines = {
            name: over_seeds({k: [run[f"{key} {k}"] for run in found] for k in KEPT})
            for name, found in runs.items()
        }
        return Panel(x_label, y_label, lines)

    spectrum = panel("gain", "feature i", "σᵢ²: twice the H-score that it adds")
    return {
        "mcr-spectrum": line_plot(
            [spectrum, panel("accuracy", "leading features kept", "MNIST test accuracy, %")]
        )
    }
