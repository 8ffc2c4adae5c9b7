"""Galleries of drawings on the shipped encoder: unknowns at each size, and accuracy."""

from functools import partial

import numpy as np

from experiments import gallery_grid
from experiments.gallery_grid import RULES, Pool
from experiments.lab import Lab, Outputs, Record
from fewshot_jax import load_model
from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.sources import open_source
from fewshot_jax.open_set.rule import ModelTraits
from fewshot_jax.reporting.tables import Table

SIZES = {
    "any script": [
        *((n, k) for n in (2, 5, 20, 100, 300) for k in (1, 5, 15)),
        (1000, 1),
        (1000, 5),
    ],
    "one script": [(n, k) for n in (2, 5, 12, 20) for k in (1, 5, 15)],
}
SHAPES = ((1, "even"), (5, "even"), (15, "even"), (15, "single"), (5, "two looks"))


def measure(lab: Lab) -> Record:
    model = load_model()
    data = open_source("omniglot").load("evaluation", model.preprocessing)
    x, count = model.embed_prepared(data.images), len(data.class_names)
    in_runs = splits.omniglot_splits(data)["eval10"]
    scripts = [group for group in data.alphabet_classes.values() if in_runs[group[0]]]
    pools = {
        "any script": Pool(x, data, [np.arange(count)], ModelTraits.of(model)),
        "one script": Pool(x, data, scripts, ModelTraits.of(model)),
    }
    turned = np.concatenate(
        [x, model.embed_prepared(np.rot90(np.asarray(data.images), axes=(1, 2)))]
    )
    both = Dataset.named(turned, np.concatenate([data.labels, data.labels + count]))
    large = Pool(turned, both, [np.arange(2 * count)], ModelTraits.of(model))
    most = 2 if lab.smoke else 200
    unknowns = {
        kind: {
            f"{n:,} × {k}": gallery_grid.unknowns(large if n > count else pools[kind], n, k, most)
            for n, k in lab.some(sizes)
        }
        for kind, sizes in SIZES.items()
    }
    accuracy = {
        f"{k}, {shape}": gallery_grid.accuracies(pools["one script"], 20, k, shape, min(most, 30))
        for k, shape in lab.some(SHAPES)
    }
    return {"unknowns": unknowns, "accuracy": accuracy}


def build(lab: Lab) -> Outputs:
    settings = [load_model().fingerprint, SIZES, SHAPES]
    found = lab.stored("galleries", settings, partial(measure, lab), gallery_grid.behaviour)
    if not found:
        return {}
    rows = [gallery_grid.accuracy_row(*each) for each in found["accuracy"].items()]
    outputs: Outputs = {
        "galleries-accuracy": Table("", ["examples a class", *RULES, "lead over the best"], rows)
    }
    for kind, cells in found["unknowns"].items():
        outputs[f"galleries-{kind.replace(' ', '-')}"] = gallery_grid.unknowns_table(cells)
    return outputs
