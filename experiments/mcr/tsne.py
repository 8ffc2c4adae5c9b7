"""t-SNE of both feature sets, trained on 1,000 samples with k = 10."""

from pathlib import Path

import numpy as np

from experiments.lab import Lab, Outputs, Record
from fewshot_jax import load_model
from fewshot_jax.data.sources import open_source
from fewshot_jax.recipes import MCR
from fewshot_jax.reporting import plots
from fewshot_jax.reporting.tables import LOSS_NAMES

FILES = {"hscore": "model.safetensors", "logloss": "logloss.safetensors"}


def project(folder: Path) -> Record:
    from sklearn.manifold import TSNE

    test = open_source("mnist").load("test", MCR["paper"].preprocessing).take(np.arange(1500))
    features = {loss: load_model(folder / file).embed(test.images) for loss, file in FILES.items()}
    points = {loss: TSNE(random_state=0).fit_transform(f).tolist() for loss, f in features.items()}
    return {"points": points, "labels": test.labels.tolist()}


def build(lab: Lab) -> Outputs:
    run = lab.run(
        "tsne", MCR["paper"].updated(samples=1000, features=10, epochs=50), "mnist", project
    )
    if run is None:
        return {}
    figure, panels = plots.new_figure(2, height=4.2)
    for axes, (loss, points) in zip(panels, run["points"].items(), strict=True):
        for digit, marker in enumerate(plots.MARKERS):
            own = np.array(points)[np.array(run["labels"]) == digit]
            axes.scatter(
                *own.T, s=7, marker=marker, color=plots.COLOURS[digit % 6], lw=0, alpha=0.7
            )
            axes.text(
                *np.median(own, 0), str(digit), size=15, weight="bold", ha="center", va="center"
            )
        title = f"{LOSS_NAMES[loss]}: {run['models'][loss]['accuracy']['mean']:.1%} on the test set"
        axes.set(title=title, xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
    return {"mcr-tsne": plots.png(figure)}
