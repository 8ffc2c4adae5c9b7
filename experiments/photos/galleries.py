"""Galleries of photographs, on the classes that chose no setting."""

from functools import partial

import numpy as np

from experiments import dependence, gallery_grid
from experiments.gallery_grid import RULE, RULES
from experiments.lab import Lab, Outputs, Record
from experiments.photos import samples
from fewshot_jax.reporting.tables import Table

SIZES = {
    "grocery": [(n, k) for n in (2, 5, 20) for k in (1, 5, 10)],
    "ucmerced": [(n, k) for n in (2, 5) for k in (1, 5, 15)],
}
SHAPES = ((1, "even"), (5, "even"), (10, "even"), (10, "single"), (5, "two looks"))
CLASS_TOKEN = 384


def measure() -> Record:
    found: Record = {"unknowns": {}, "accuracy": {}}
    for name, title in samples.NAMES.items():
        pool = samples.pool(name)
        for n, k in SIZES.get(name, []):
            most = 100 if n < 20 else 20
            found["unknowns"][f"{title}, {n} × {k}"] = gallery_grid.unknowns(pool, n, k, most)
        for k, shape in SHAPES[: 2 if name == "fashion" else None]:
            count = 20 if name == "grocery" else 50
            galleries = gallery_grid.accuracies(
                pool, len(pool.groups[0]), k, shape, count, CLASS_TOKEN
            )
            found["accuracy"][f"{title}, {k}, {shape}"] = np.round(galleries, 4).tolist()
    return found


def build(lab: Lab) -> Outputs:
    code = partial(dependence.source, *RULE, *samples.FEATURES)
    lab = lab if samples.available() and not lab.smoke else lab.without_running()
    if not (found := lab.stored("photo-galleries", [SIZES, SHAPES], measure, code)):
        return {}
    rows = [gallery_grid.accuracy_row(*each) for each in found["accuracy"].items()]
    return {
        "photos-accuracy": Table("", ["set, examples a class", *RULES, "lead over the best"], rows),
        "photos-unknowns": gallery_grid.unknowns_table(found["unknowns"], ""),
    }
