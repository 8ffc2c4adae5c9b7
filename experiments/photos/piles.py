"""Sorting piles of uneven kinds, beside k-means and logistic regression."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from experiments.lab import Lab, Outputs, Record
from experiments.photos import samples
from experiments.photos.accuracy import logistic_regression
from experiments.photos.heads import CLASS_TOKEN
from experiments.photos.prior import Trial
from fewshot_jax import load_model
from fewshot_jax._runtime.arrays import unit_rows
from fewshot_jax.data import splits
from fewshot_jax.data.sources import open_source
from fewshot_jax.evaluation.trials import mean_and_interval
from fewshot_jax.gallery import spreading
from fewshot_jax.gallery.spreading import DEFAULTS, UNLABELLED, Settings
from fewshot_jax.reporting.tables import Table

PILES, KINDS, SMALLEST, SUGGESTED, STRANGERS, MOST_LOST = 30, 15, 3, 30, 0.1, 0.1
FIRST_SEED = 1000  # The method was designed on other piles.
WAYS = "suggested", "one a class"  # of labelling
CANDIDATES = {
    "ridge": (0.005, 0.02, 0.08),
    "least_share": (0.45, 0.5, 0.55, 0.6, 0.65),
    "sharpness": (3.0, 4.0, 6.0, 8.0),
}
DRAWINGS = "Omniglot, `eval10`"


class Drawn(NamedTuple):
    x: np.ndarray
    truth: np.ndarray  # Strangers have the number after the kinds'.
    ways: int
    examples: np.ndarray  # a random row of each kind


def piles(x: np.ndarray, labels: np.ndarray, groups: Any, strangers: float) -> Iterator[Drawn]:
    """Each takes its kinds from one group of classes, and its strangers from the rest of that."""
    for seed, group in zip(range(FIRST_SEED, FIRST_SEED + PILES), itertools.cycle(groups)):
        order = (rng := np.random.default_rng(seed)).permutation(group)
        ways = min(KINDS, len(order) - (max(len(order) // 5, 2) if strangers else 0))
        whole = [rng.permutation(np.flatnonzero(labels == each)) for each in order[:ways]]
        kinds: list[np.ndarray] = []
        while sum(map(len, kinds)) < 2 * SUGGESTED:  # Or few would be left to sort.
            kinds = [rows[: rng.integers(SMALLEST, len(rows) + 1)] for rows in whole]
        others = rng.permutation(np.flatnonzero(np.isin(labels, order[ways:])))
        kinds.append(others[: round(sum(map(len, kinds)) * strangers / (1 - strangers))])
        truth = np.repeat(np.arange(ways + 1), list(map(len, kinds)))
        yield Drawn(x[np.concatenate(kinds)], truth, ways, np.searchsorted(truth, np.arange(ways)))


def _suggested(pile: Drawn, settings: Settings) -> np.ndarray:
    rows = spreading.suggestions(pile.x, np.full(len(pile.x), UNLABELLED), settings)
    return np.array(list(itertools.islice(rows, SUGGESTED)))


def _ours(pile: Drawn, rows: np.ndarray, settings: Settings) -> list[float]:
    """Over the other rows: accuracy, strangers and members set aside, log-loss, confidence."""
    named = np.union1d(pile.truth[rows], pile.ways)
    classes = np.full(len(pile.x), UNLABELLED)
    classes[rows] = np.searchsorted(named, pile.truth[rows])
    found = spreading.matches(pile.x, classes, len(named) - 1, 1, settings)
    rest, strange = classes == UNLABELLED, pile.truth == pile.ways
    right, chances = named[found.classes[:, 0]] == pile.truth, found.confidences[:, 0]
    losses = -np.log(np.where(right, chances, 1 - chances).clip(1e-6))
    caught = (~found.known[rest & strange]).sum() / max((rest & strange).sum(), 1)
    lost = (~found.known[rest & ~strange]).mean()
    return [right[rest].mean(), caught, lost, losses[rest].mean(), chances[rest].mean()]


def _baseline(pile: Drawn, width: int | None) -> list[float]:
    from sklearn.cluster import KMeans

    x = unit_rows(pile.x[:, :width])
    left, lengths, _ = np.linalg.svd(x, full_matrices=False)
    x = left * lengths  # The same distances, in fewer columns.
    central = KMeans(SUGGESTED, n_init=5, random_state=0).fit_transform(x).argmin(0)
    rests = ((rows, np.delete(np.arange(len(x)), rows)) for rows in (central, pile.examples))
    return [logistic_regression(x, Trial(a, pile.truth[a], b, pile.truth[b])) for a, b in rests]


def _measured(x: np.ndarray, labels: np.ndarray, groups: Any, width: int | None) -> Record:
    """For each setting's candidates, (candidate, pile, way of labelling, measure)."""
    clean, mixed = (list(piles(x, labels, groups, share)) for share in (0, STRANGERS))
    found: Record = {"baseline": [_baseline(pile, width) for pile in clean]}
    found["baseline, all features"] = [_baseline(pile, None) for pile in clean]
    asked = [_suggested(pile, DEFAULTS) for pile in mixed]
    for name, values in CANDIDATES.items():
        found[name] = []
        for settings in (DEFAULTS._replace(**{name: value}) for value in values):
            pairs: Any = zip(mixed, asked, strict=True)
            if name == "ridge":
                pairs = ((pile, _suggested(pile, settings)) for pile in clean)
            each = [[_ours(p, rows, settings) for rows in (a, p.examples)] for p, a in pairs]
            # Only accuracy is given an interval, so the others keep their means alone.
            kept = np.array(each) if name == "ridge" else np.mean(each, 0, keepdims=True)
            found[name].append(kept.round(3).tolist())
    return found


def measure() -> Record:
    found = {}
    for name, title in samples.NAMES.items():
        data = samples.embedded(name)
        groups = [np.unique(data["labels"])]
        found[title] = _measured(unit_rows(data["x"]), data["labels"], groups, CLASS_TOKEN)
    model = load_model()
    letters = open_source("omniglot").load("evaluation", model.preprocessing)
    letters = letters.only(splits.omniglot_splits(letters)["eval10"])
    x, alphabets = model.embed_prepared(letters.images), list(letters.alphabet_classes.values())
    return {"sets": found | {DRAWINGS: _measured(x, letters.labels, alphabets, None)}}


def behaviour() -> list[float]:
    x = unit_rows(np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32))
    pile = Drawn(x, np.arange(40) % 3, 2, np.arange(2))
    return [*samples.behaviour(), *map(float, _ours(pile, _suggested(pile, DEFAULTS), DEFAULTS))]


# From the means (candidate, way of labelling, measure) over some sets, the best candidate.
_CHOICES: dict[str, Callable[[np.ndarray], Any]] = {
    "ridge": lambda means: means[..., 0].mean(1).argmax(),
    "least_share": lambda means: max((means[..., 2].max(1) <= MOST_LOST).sum() - 1, 0),
    "sharpness": lambda means: means[..., 3].mean(1).argmin(),
}


def chosen(sets: Record, name: str, without: str | None = None) -> int:
    """The best candidate for a setting, on the sets of photographs but one."""
    others = [sets[title][name] for title in samples.NAMES.values() if title != without]
    return int(_CHOICES[name](np.mean(others, (0, 2))))


def build(lab: Lab) -> Outputs:
    if lab.smoke or not samples.available():
        lab = lab.without_running()
    protocol = [PILES, KINDS, SUGGESTED, STRANGERS, FIRST_SEED, CANDIDATES]
    if not (found := lab.stored("piles", protocol, measure, behaviour)):
        return {}
    sets, photographs = found["sets"], list(samples.NAMES.values())

    def percent(titles: list[str], name: str) -> np.ndarray:
        """Pile by pile, averaged over these sets, each under the others' choice."""
        left_out = (
            sets[title][name][chosen(sets, name, title)]
            if name in CANDIDATES
            else sets[title][name]
            for title in titles
        )
        return 100 * np.mean(list(left_out), 0)

    rows = []
    groups = {title: [title] for title in photographs} | {"**mean of the seven**": photographs}
    for title, titles in (groups | {DRAWINGS: [DRAWINGS]}).items():
        ours, theirs = percent(titles, "ridge")[..., 0], percent(titles, "baseline")
        aside, cells = percent(titles, "least_share")[0], [title]
        for way in range(len(WAYS)):
            cells.append("{:.1f} ± {:.1f}".format(*mean_and_interval(ours[:, way])))
            cells += [f"{theirs[:, way].mean():.1f}", "{:.0f} / {:.1f}".format(*aside[way, 1:3])]
        rows.append(cells)
    header = [
        "set",
        "30 suggested",
        "baseline",
        "set aside",
        "one a class",
        "baseline",
        "set aside",
    ]
    stronger = percent(photographs, "baseline, all features").mean(0)
    note = "Given all of our features, the baseline's means are {:.1f} and {:.1f}."
    return {"piles": Table("", header, rows, note.format(*stronger))}
