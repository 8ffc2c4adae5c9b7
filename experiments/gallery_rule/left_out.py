"""`known` and the confidence on each set of photographs, from a rule that was fitted without it."""

from collections import defaultdict

import numpy as np

from experiments import gallery_grid
from experiments.gallery_rule import fitting, simulation, sources
from experiments.lab import Lab, Outputs, Record
from experiments.photos import prior, samples
from fewshot_jax.open_set.rule import ModelTraits

_SEVERAL, _ONE = (2, 5, 10, 20), (1,)
# The numbers of classes, the examples of each, and whether the gallery is given plain vectors.
ROWS = {
    "2 to 20 × 1": (_SEVERAL, 1, False),
    "2 to 20 × 2": (_SEVERAL, 2, False),
    "2 to 20 × 5": (_SEVERAL, 5, False),
    "2 to 20 × 10": (_SEVERAL, 10, False),
    "1 × 1": (_ONE, 1, False),
    "1 × 2": (_ONE, 2, False),
    "1 × 5": (_ONE, 5, False),
    "1 × 10": (_ONE, 10, False),
    "vectors, 2 to 20 × 1": (_SEVERAL, 1, True),
    "vectors, 2 to 20 × 5": (_SEVERAL, 5, True),
    "vectors, 1 × 5": (_ONE, 5, True),
}
BY_SET = ("2 to 20 × 1", "2 to 20 × 5", "1 × 5")
GALLERIES = 80  # for each set and row


def measure() -> Record:
    together, by_set = defaultdict(list), defaultdict(dict)  # type: ignore[var-annotated]
    for name, title in samples.NAMES.items():
        weights = fitting.fit(sources.real(without=name), sources.synthetic())
        pool = prior.left_out(name)
        tokens = simulation.unit(pool.embeddings[:, : samples.encoder().network.width])
        vectors = pool._replace(embeddings=tokens, traits=ModelTraits(), crops=None)
        for row, (sizes, shots, plain) in ROWS.items():
            possible = [size for size in sizes if size < len(pool.groups[0])]
            count = GALLERIES // len(possible)
            trials = [trial for size in possible for trial in pool.draw(size, shots, count)]
            found = gallery_grid.answers(vectors if plain else pool, trials, weights)
            together[row] += found
            if row in BY_SET:
                by_set[row][f"{title}, {row}"] = gallery_grid.summary(found)
    return {
        "together": {row: gallery_grid.summary(found) for row, found in together.items()},
        "by_set": {key: cell for cells in by_set.values() for key, cell in cells.items()},
    }


def _behaviour() -> list[float]:
    return np.concatenate([gallery_grid.behaviour(), samples.behaviour()]).tolist()


def build(lab: Lab) -> Outputs:
    lab = lab if samples.available() and not lab.smoke else lab.without_running()
    if not (found := lab.stored("gallery-rule", [ROWS, GALLERIES], measure, _behaviour)):
        return {}
    by_set = gallery_grid.unknowns_table(found["by_set"], "set, classes × examples")
    return {
        "photos-unknowns": gallery_grid.unknowns_table(found["together"]),
        "photos-unknowns-by-set": by_set,
    }
