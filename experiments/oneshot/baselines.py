"""The baselines that learn nothing, on the official runs."""

import numpy as np
from scipy.spatial.distance import cdist

from experiments.lab import NOT_MEASURED, Lab, Outputs, Record
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from fewshot_jax.evaluation import trials
from fewshot_jax.reporting.tables import Table


def modified_hausdorff(queries: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Minus Dubuisson and Jain's distance between the centred dark pixels of square images."""

    def points(flat: np.ndarray) -> np.ndarray:
        side = round(len(flat) ** 0.5)
        ink = np.argwhere(flat.reshape(side, side) < 128)
        return ink - ink.mean(0)

    def distance(a: np.ndarray, b: np.ndarray) -> float:
        squared = cdist(a, b, "sqeuclidean")
        return max(np.sqrt(squared.min(axis)).mean() for axis in (0, 1))

    def episode(rows: np.ndarray, columns: np.ndarray) -> list[list[float]]:
        candidates = [points(image) for image in columns]
        return [[-distance(query, each) for each in candidates] for query in map(points, rows)]

    return np.array([episode(*pair) for pair in zip(queries, support, strict=True)])


BASELINES = {
    "pixel nearest neighbour": (trials.pixel_distance, "21.7"),
    "modified Hausdorff": (modified_hausdorff, "61.25"),
}


def measure() -> Record:
    runs = open_source("omniglot").load("runs", Preprocessing(105))
    pixels, episodes = np.asarray(runs.images).reshape(len(runs), -1), trials.official(runs)
    return {
        name: trials.outcome(how, pixels, episodes).summary for name, (how, _) in BASELINES.items()
    }


def _toy_scores() -> list[float]:
    images = 255 * np.random.default_rng(0).integers(0, 2, (4, 64), np.uint8)
    episodes = trials.Episodes(np.array([[[0], [1]]]), np.array([[2, 3]]))
    return np.ravel([trials.score(how, images, episodes) for how, _ in BASELINES.values()]).tolist()


def build(lab: Lab) -> Outputs:
    found = lab.stored("baselines", list(BASELINES), measure, _toy_scores)
    rows = [
        [name, f"{100 * found[name]['mean']:.2f}" if found else NOT_MEASURED, published]
        for name, (_, published) in BASELINES.items()
    ]
    return {"baselines": Table("", ["official runs, %", "ours", "published"], rows)}
