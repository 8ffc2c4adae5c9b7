"""`known` and the confidence over gallery sizes, and accuracy beside simpler rules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from experiments.lab import Record
from fewshot_jax import load_model
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.evaluation.trials import mean_and_interval
from fewshot_jax.open_set import confidence, measuring
from fewshot_jax.open_set.rule import ModelTraits, Rule
from fewshot_jax.reporting.tables import Table

RATES = (0.05, 0.01)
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


def behaviour() -> list[float]:
    """The rule's answers in toy galleries. They change when it does."""
    rng, found = np.random.default_rng(0), []
    x = rng.normal(size=(8, 1, 24)) + 0.8 * rng.normal(size=(8, 6, 24))
    x = (x / np.linalg.norm(x, axis=2, keepdims=True)).astype(np.float32)
    for traits in (ModelTraits(), ModelTraits(pretrained=True), ModelTraits.of(load_model())):
        for shots in (1, 5):
            rule = Rule.fit(x[:5, :shots].reshape(-1, 24), np.arange(5).repeat(shots), traits)
            found += rule.match(x[3:7, 5], RATES[0]).confidences[:, 0].tolist()
            found += [confidence.threshold(confidence.shipped(), rule.summary, None, RATES[0])]
    return np.round(found, 4).tolist()


def answers(
    pool: Pool, trials: Sequence[measuring.Trial], weights: confidence.Weights | None = None
) -> list[list[measuring.Answers]]:
    """For each trial, at each of `RATES`. `weights` take the place of the shipped network's."""
    x, found = pool.embeddings, []
    for trial in trials:
        rule = measuring.fitted(x, pool.crops, trial.examples, trial.classes, pool.traits)
        rule = rule._replace(weights=weights)
        found.append([measuring.answered(rule, x, trial, rate) for rate in RATES])
    return found


def summary(found: list[list[measuring.Answers]]) -> Record:
    five, one = map(measuring.summary, zip(*found, strict=True))
    del five["roc"]
    strict = [one["true_accept_rate"], one["false_accept_rate"]]
    return five | {"strict": strict, "count": len(found)}


def unknowns(pool: Pool, enrolled: int, shots: int, most: int = 200) -> Record:
    count = int(np.clip(3000 / (enrolled * shots**0.2), min(5, most), most))
    return summary(answers(pool, pool.draw(enrolled, shots, count)))


def unknowns_table(cells: Record, first: str = "classes × examples") -> Table:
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
    header = [first, "accuracy", "enrolled known", "strangers known"]
    return Table("", [*header, "both, at 1%", "calibration error", "galleries"], rows)


def simpler_answers(x: np.ndarray, classes: np.ndarray, queries: np.ndarray) -> list[np.ndarray]:
    from sklearn.linear_model import LogisticRegression

    means = np.array([x[classes == each].mean(0) for each in np.unique(classes)])
    return [
        classes[(queries @ x.T).argmax(1)],
        (queries @ means.T / np.linalg.norm(means, axis=1)).argmax(1),
        LogisticRegression(alpha=0.01, max_iter=1000).fit(x, classes).predict(queries),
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
