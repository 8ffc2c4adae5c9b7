"""The estimators beside scikit-learn's: one fit in a fresh process, and its score on new rows."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments.bench import inputs, worker
from experiments.bench.contenders import Contender, work

_NEW_ROWS = 4000
# Rows, columns and classes; and how far apart the classes are. Pixels are MNIST's.
_CLASSIFIED = {
    "10,000 × 784 pixels, 10 classes": (10_000, 784, 10, 0),
    "20,000 × 384, 10 classes": (20_000, 384, 10, 0.1),
    "10,000 × 384, 500 classes": (10_000, 384, 500, 0.25),
    "500 × 10,000, 10 classes": (500, 10_000, 10, 0.07),
}


def regressor(rows: int, peer: bool) -> dict[str, Any]:
    import optax  # noqa: F401  (neither side's imports are timed)
    from sklearn.datasets import make_friedman1
    from sklearn.neural_network import MLPRegressor

    from fewshot_jax import MCRRegressor

    x, y = make_friedman1(rows + _NEW_ROWS, noise=1, random_state=0)
    kind: Any = partial(MLPRegressor, max_iter=500) if peer else MCRRegressor
    model = kind(hidden_layer_sizes=(64, 64), random_state=0)
    _, seconds = worker.once(lambda: model.fit(x[:rows], y[:rows]))
    return {"seconds": seconds, "value": model.score(x[rows:], y[rows:])}


def pair(rows: int, peer: bool) -> dict[str, Any]:
    from sklearn.cross_decomposition import CCA

    from fewshot_jax import MaximalCorrelation

    rng = np.random.default_rng(0)
    shared = rng.normal(size=(rows + _NEW_ROWS, 10))
    signals: Any = shared @ rng.normal(0, 0.15, (2, 10, 100))
    x, y = signals + rng.normal(size=(2, len(shared), 100))
    model = CCA(10) if peer else MaximalCorrelation(10)
    _, seconds = worker.once(lambda: model.fit(x[:rows], y[:rows]))
    table = np.corrcoef(np.hstack(model.transform(x[rows:], y[rows:])).T)
    return {"seconds": seconds, "value": np.trace(table[:10, 10:])}


def gaussian_classes(rows: int, width: int, classes: int, gap: float) -> tuple[Any, Any]:
    """Half of the noise is shared among the columns, as it is in embeddings."""
    rng, labels = np.random.default_rng(0), np.arange(rows) % classes
    shared = rng.normal(size=(rows, 30)) @ rng.normal(0, 30**-0.5, (30, width))
    centres = rng.normal(0, gap, (classes, width))
    return centres[labels] + shared + rng.normal(size=(rows, width)), labels


def classifier(title: str, peer: bool, mnist: str | None = None) -> dict[str, Any]:
    from sklearn.linear_model import LogisticRegression

    from fewshot_jax import MCRClassifier

    rows, width, classes, gap = _CLASSIFIED[title]
    if mnist:
        x, y = (np.load(mnist)[key][: rows + _NEW_ROWS] for key in ("train", "train_labels"))
        x = x.reshape(-1, width) / 255
    else:
        x, y = gaussian_classes(rows + _NEW_ROWS, width, classes, gap)
    model = LogisticRegression() if peer else MCRClassifier()
    _, seconds = worker.once(lambda: model.fit(x[:rows], y[:rows]))
    return {"seconds": seconds, "value": model.score(x[rows:], y[rows:])}


def contests(scratch: Path) -> Iterator[tuple[str, Contender, dict[str, Contender]]]:
    """Each row's title, our side, and the peer's."""

    def run(peer: bool, request: dict[str, Any], _: int) -> Any:
        data = {"mnist": inputs.mnist(scratch)} if "pixels" in request.get("title", "") else {}
        return work(sys.executable, "estimators", **request, **data, peer=peer, notebook=True)

    def sides(peer: str, **request: Any) -> tuple[Contender, dict[str, Contender]]:
        return partial(run, False, request), {f"`{peer}`": partial(run, True, request)}

    for title in _CLASSIFIED:
        yield (
            f"`MCRClassifier`, {title}",
            *sides("LogisticRegression", work="classifier", title=title),
        )
    for rows in (1000, 50_000):
        yield f"`MCRRegressor`, {rows:,} rows", *sides("MLPRegressor", work="regressor", rows=rows)
    for rows in (1000, 50_000):
        yield f"`MaximalCorrelation`, {rows:,} rows", *sides("CCA", work="pair", rows=rows)


if __name__ == "__main__":
    worker.serve({each.__name__: each for each in (regressor, pair, classifier)})
