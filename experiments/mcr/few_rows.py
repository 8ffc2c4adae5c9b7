"""`MCRClassifier()` beside logistic regression, from one row a class to a thousand."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.lab import NOT_MEASURED, Lab, Outputs, Record
from fewshot_jax import MCRClassifier
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from fewshot_jax.embedding.model_file import load_encoder
from fewshot_jax.reporting.tables import Table

Data = tuple[np.ndarray, np.ndarray]
SEEDS = {1: 20, 2: 20, 5: 20, 20: 10, 100: 3, 1000: 2}  # by rows a class
_TEST_ROWS = 2000


def _mnist(side: int) -> Data:
    data = open_source("mnist").load("train", Preprocessing(side))
    return np.asarray(data.images[:15_000]).reshape(15_000, -1) / 255, data.labels[:15_000]


def _embedded(name: str, count: int) -> Data:
    model = replace(load_encoder(None), views=1)
    data = open_source(name).load("train", model.preprocessing)
    return model.embed_prepared(data.images[:count]), data.labels[:count]


def _table(
    classes: int, columns: int, gap: float, skewed: bool = False, outliers: float = 0
) -> Data:
    """Gaussian classes, in units that span five powers of ten."""
    rng = np.random.default_rng(1)
    y = np.arange(1500 * classes) % classes
    x = rng.normal(0, gap, (classes, columns))[y] + rng.normal(size=(len(y), columns))
    x += (rng.random(x.shape) < outliers) * rng.normal(0, 50, x.shape)
    return (np.exp(x) if skewed else x) * 10 ** rng.uniform(-2, 3, columns), y


# The loader, and whether the units are mixed.
SETS: dict[str, tuple[Callable[[], Data], bool]] = {
    "digits, 8×8": (partial(datasets.load_digits, return_X_y=True), False),
    "wine": (partial(datasets.load_wine, return_X_y=True), True),
    "breast cancer": (partial(datasets.load_breast_cancer, return_X_y=True), True),
    "iris": (partial(datasets.load_iris, return_X_y=True), False),
    "MNIST, 14×14": (partial(_mnist, 14), False),
    "MNIST, 28×28": (partial(_mnist, 28), False),
    "Omniglot, embedded": (partial(_embedded, "omniglot-small1", 1000), False),
    "digits, embedded": (partial(_embedded, "digits", 1797), False),
    "synthetic, 1% outliers": (partial(_table, 4, 12, 0.8, outliers=0.01), True),
    "synthetic, skewed": (partial(_table, 4, 12, 0.8, skewed=True), True),
    "synthetic, 12 classes in 2-D": (partial(_table, 12, 2, 5), True),
}


def measure(name: str, seeds: dict[int, int]) -> Record:
    load, mixed = SETS[name]
    x, y = load()
    peer = LogisticRegression(max_iter=1000)
    models = [MCRClassifier(), make_pipeline(StandardScaler(), peer) if mixed else peer]
    members = [np.flatnonzero(y == label) for label in np.unique(y)]

    def scores(rows: int, seed: int) -> list[list[float]]:
        """The accuracies of both models, and then their log-losses."""
        rng = np.random.default_rng([rows, seed])
        train = np.concatenate([rng.permutation(each)[:rows] for each in members])
        test = rng.permutation(np.setdiff1d(np.arange(len(y)), train))[:_TEST_ROWS]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            chances = [model.fit(x[train], y[train]).predict_proba(x[test]) for model in models]
        classes = np.unique(y)
        return [
            [np.mean(classes[each.argmax(1)] == y[test]) for each in chances],
            [log_loss(y[test], each, labels=classes) for each in chances],
        ]

    return {
        str(rows): np.mean([scores(rows, seed) for seed in range(count)], 0).tolist()
        for rows, count in seeds.items()
        if rows < min(map(len, members))
    }


def _toy_scores() -> list[float]:
    return np.ravel([*measure("wine", {5: 1}).values(), *measure("iris", {5: 1}).values()]).tolist()


def build(lab: Lab) -> Outputs:
    names, seeds = lab.some(list(SETS)), {1: 1, 5: 1} if lab.smoke else SEEDS

    def measure_all() -> Record:
        return {name: measure(name, seeds) for name in names}

    found = lab.stored("few-rows", [names, seeds], measure_all, _toy_scores)

    def table(kind: int, shown: Callable[[float], str]) -> Table:
        def cell(name: str, rows: int) -> str:
            if not found:
                return NOT_MEASURED
            both = found[name].get(str(rows))
            return " / ".join(map(shown, both[kind])) if both else ""

        cells = [[name, *(cell(name, rows) for rows in seeds)] for name in names]
        return Table("", ["rows a class", *(f"{rows:,}" for rows in seeds)], cells)

    return {
        "few-rows": table(0, lambda accuracy: f"{100 * accuracy:.1f}"),
        "few-rows-log-loss": table(1, lambda loss: f"{loss:.2f}"),
    }
