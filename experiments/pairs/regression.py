"""`MCRRegressor` beside scikit-learn's regressors, and how often its 90% intervals hold."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.lab import Lab, Outputs, Record, mean_over_seeds
from fewshot_jax import MCRRegressor
from fewshot_jax.reporting.tables import Table

Data = tuple[np.ndarray, np.ndarray]
HIDDEN, _TEST_ROWS = (64, 64), 4000


def _synthetic(kind: str, count: int, seed: int) -> Data:
    rng = np.random.default_rng(seed)
    x, noise = rng.uniform(-2, 2, (count, 5)), rng.normal(size=count)
    mean = np.sin(2 * x[:, 0]) + x[:, 1]
    if kind == "uneven":
        return x, mean + (0.1 + np.abs(x[:, 2])) * noise
    return x, mean + rng.choice([-1, 1], count) * (1.5 + x[:, 2] / 2) + 0.2 * noise


# From the number of rows and a seed to the data; and the rows to train on.
_SETS: dict[str, tuple[Callable[[int, int], Data], int]] = {
    "Friedman 1, 500 rows": (lambda n, s: datasets.make_friedman1(n, noise=1, random_state=s), 500),
    "Friedman 1, 2,000 rows": (
        lambda n, s: datasets.make_friedman1(n, noise=1, random_state=s),
        2000,
    ),
    "diabetes, 331 rows": (lambda n, s: datasets.load_diabetes(return_X_y=True), 331),
    "noise that grows with a column, 2,000 rows": (partial(_synthetic, "uneven"), 2000),
    "noise with two modes, 2,000 rows": (partial(_synthetic, "modes"), 2000),
    "Friedman 2, 1,000 rows": (
        lambda n, s: datasets.make_friedman2(n, noise=125, random_state=s),
        1000,
    ),
    "Friedman 3, 1,000 rows": (
        lambda n, s: datasets.make_friedman3(n, noise=0.1, random_state=s),
        1000,
    ),
}


def measure(name: str, seed: int) -> Record:
    make, count = _SETS[name]
    data = make(count + _TEST_ROWS, 100 + seed)
    x, test_x, y, test_y = train_test_split(*data, train_size=count, random_state=100 + seed)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 3, 13)))
    # As it comes, and scaled with early stopping: whichever does better on the test rows.
    network = partial(MLPRegressor, hidden_layer_sizes=HIDDEN, max_iter=500, random_state=seed)
    stopped = make_pipeline(StandardScaler(), network(early_stopping=True))
    peers = network(), TransformedTargetRegressor(stopped, transformer=StandardScaler())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        found = {"mlp": max(peer.fit(x, y).score(test_x, test_y) for peer in peers)}
    found["ridge"] = ridge.fit(x, y).score(test_x, test_y)
    for key, hidden in {"linear": (), "network": HIDDEN}.items():
        ours = MCRRegressor(hidden_layer_sizes=hidden, random_state=seed).fit(x, y)
        low, high = ours.predict_interval(test_x).T
        found[key] = ours.score(test_x, test_y)
        found[f"{key} covers"] = 100 * float(np.mean((low <= test_y) & (test_y <= high)))
    return found


@cache
def _toy_predictions() -> list[float]:
    x, y = _synthetic("uneven", 200, 0)
    models = MCRRegressor(), MCRRegressor(hidden_layer_sizes=8, max_steps=10)
    return np.ravel([model.fit(x, y).predict_interval(x[:3]) for model in models]).tolist()


def build(lab: Lab) -> Outputs:
    columns = {
        "ridge": 3,
        "mlp": 3,
        "linear": 3,
        "network": 3,
        "linear covers": 1,
        "network covers": 1,
    }
    rows = []
    for number, name in enumerate(lab.some(list(_SETS))):
        seeds = 10 if "diabetes" in name else 4
        runs = lab.repeated(
            f"regression-{number}", seeds, name, partial(measure, name), _toy_predictions
        )
        rows.append([name, *(mean_over_seeds(runs, *column) for column in columns.items())])
    header = ["data", "`RidgeCV`", "`MLPRegressor`", "ours, linear", "ours, network"]
    return {"regression": Table("", [*header, "linear covers, %", "network covers, %"], rows)}
