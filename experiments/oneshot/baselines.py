"""The baselines that learn nothing, on the official runs."""

from functools import partial

import numpy as np

from experiments import dependence
from experiments.lab import NOT_MEASURED, Lab, Outputs, Record
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from fewshot_jax.evaluation import trials
from fewshot_jax.evaluation.baselines import modified_hausdorff, pixel_distance
from fewshot_jax.reporting.tables import Table

BASELINES = {
    "pixel nearest neighbour": (pixel_distance, "21.7"),
    "modified Hausdorff": (modified_hausdorff, "61.25"),
}


def measure() -> Record:
    runs = open_source("omniglot").load("runs", Preprocessing(105))
    pixels, episodes = np.asarray(runs.images).reshape(len(runs), -1), trials.official(runs)
    return {
        name: trials.outcome(how, pixels, episodes).summary for name, (how, _) in BASELINES.items()
    }


def build(lab: Lab) -> Outputs:
    code = partial(dependence.source, "evaluation/baselines.py", "evaluation/trials.py")
    found = lab.stored("baselines", list(BASELINES), measure, code)
    rows = [
        [name, f"{100 * found[name]['mean']:.2f}" if found else NOT_MEASURED, published]
        for name, (_, published) in BASELINES.items()
    ]
    return {"baselines": Table("", ["official runs, %", "ours", "published"], rows)}
