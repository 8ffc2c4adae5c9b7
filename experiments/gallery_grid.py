"""`known` and the confidence over gallery sizes, and accuracy beside simpler rules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from experiments.lab import Record
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.evaluation.trials import mean_and_interval
from fewshot_jax.open_set import measuring
from fewshot_jax.open_set.rule import ModelTraits
from fewshot_jax.reporting.tables import Table

RATES = (0.05, 0.01)
RULE = (
    "open_set/*.py",
    "evaluation/calibration.py",
)
RULES = ("ours", "nearest example", "class means", "logistic regression")


class Pool(NamedTuple):
    """Embedded images, and the groups of classes that galleries are drawn from."""

    embeddings: np.ndarray
    data: Dataset
    groups: Sequence[np.ndarray]
    traits: ModelTraits
    asked: np.ndarray | None = None
    crops: np.ndarray | None = None

    def draw(self, enrolled: int, shots: int, count: int) -> list[measuring.Trial]:
        roomy = [group for group in self.groups if len(group) > enrolled + 3]
        groups = roomy or self.groups
        return list(measuring.draw(self.data, groups, enrolled, shots, count, 0, self.asked))


def unknowns(pool: Pool, enrolled: int, shots: int, most: int = 200) -> Record:
    count = int(np.clip(3000 / (enrolled * shots**0.2), min(5, most), most))
    trials = iter(pool.draw(enrolled, shots, count))
    five, one = measuring.measure(pool.embeddings, pool.traits, trials, RATES, pool.crops)
    del five["roc"]
    return five | {"strict": [one["true_accept_rate"], one["false_accept_rate"]], "count": count}


def unknowns_table(cells: Record, note: str) -> Table:
    def share(cell: Record, key: str, place: int) -> str:
        return f"{100 * cell[key]:.1f} ± {200 * cell['standard_errors'][place]:.1f}"

    rows = [
        [
            name,
            f"{100 * cell['accuracy']:.1f}",
            share(cell, "true_accept_rate", 0),
            share(cell, "false_accept_rate", 1),
            " / ".join(f"{100 * each:.1f}" for each in cell["strict"]),
            f"{cell['calibration_error']:.3f}",
            str(cell["count"]),
        ]
        for name, cell in cells.items()
    ]
    header = ["classes × examples", "accuracy", "enrolled known", "strangers known"]
    return Table("", [*header, "both, at 1%", "calibration error", "galleries"], rows, note)


def simpler_answers(x: np.ndarray, classes: np.ndarray, queries: np.ndarray) -> list[np.ndarray]:
    from sklearn.linear_model import LogisticRegression

    means = np.array([x[classes == each].mean(0) for each in np.unique(classes)])
    return [
        classes[(queries @ x.T).argmax(1)],
        (queries @ means.T / np.linalg.norm(means, axis=1)).argmax(1),
        LogisticRegression(C=100, max_iter=1000).fit(x, classes).predict(queries),
    ]


def accuracies(
    pool: Pool, enrolled: int, shots: int, shape: str, count: int, width: int | None = None
) -> list[list[float]]:
    """For each gallery and rule. Classes are "even", every other "single", or of "two looks".

    The simpler rules see the first `width` features, such as a backbone's class token.
    """
    found = []
    for examples, classes, queries, truth in pool.draw(enrolled, shots, count):
        queries, truth = queries[truth >= 0], truth[truth >= 0]
        if shape == "single":
            kept = (classes % 2 == 0) | (np.diff(classes, prepend=-1) > 0)
            examples, classes = examples[kept], classes[kept]
        if shape == "two looks":
            classes, truth = classes // 2, truth // 2
        x, asked = pool.embeddings[examples], pool.embeddings[queries]
        rule = measuring.fitted(pool.embeddings, pool.crops, examples, classes, pool.traits)
        x, asked = (
            each[:, :width] / np.linalg.norm(each[:, :width], axis=1, keepdims=True)
            for each in (x, asked)
        )
        answers = [
            rule.match(pool.embeddings[queries], RATES[0]).classes[:, 0],
            *simpler_answers(x, classes, asked),
        ]
        found.append([float(np.mean(each == truth)) for each in answers])
    return found


def accuracy_row(name: str, galleries: list[list[float]]) -> list[str]:
    found = 100 * np.array(galleries)
    lead, interval = mean_and_interval(found[:, 0] - found[:, 1 + found[:, 1:].mean(0).argmax()])
    return [name, *(f"{each:.1f}" for each in found.mean(0)), f"{lead:+.1f} ± {interval:.1f}"]
