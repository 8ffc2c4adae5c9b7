"""How members and strangers score in a gallery, found by asking it about its own examples.

An example stands in for a stranger when its class is hidden, and for a member when only itself is.
Either way, what is hidden is also kept out of the whitening, which would flatter it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fewshot_jax.open_set import class_scores
from fewshot_jax.open_set.class_scores import Layout, Solved
from fewshot_jax.open_set.metric import Metric

RIVALS = 8
_FOLDS = 8
_ENOUGH_CLASSES, _ENOUGH_PROBES = 1000, 2500


class Probes(NamedTuple):
    rows: np.ndarray  # (n,) which examples these are
    classes: np.ndarray  # (n,) their classes; numbers past the gallery's are not enrolled
    own: np.ndarray  # (n,) the score of the own class; −∞ where that has no other example
    rivals: np.ndarray  # (n, RIVALS) the best other classes
    rival_scores: np.ndarray  # (n, RIVALS)

    def where(self, wanted: np.ndarray) -> "Probes":
        return Probes(*(field[wanted] for field in self))


def joined(parts: Iterable[Probes]) -> Probes:
    return Probes(*map(np.concatenate, zip(*parts, strict=True)))


class Scorer(NamedTuple):
    """A gallery's examples under one metric."""

    metric: Metric
    x: np.ndarray
    layout: Layout
    solved: Solved

    @classmethod
    def under(cls, metric: Metric, x: np.ndarray, layout: Layout) -> "Scorer":
        return cls(metric, x, layout, class_scores.solve(metric, x, layout))

    def similarities(self, queries: np.ndarray) -> np.ndarray:
        return self.metric.similarities(queries, self.x, self.solved.lengths)

    def probe(self, asked: np.ndarray, rows: np.ndarray) -> Iterator[Probes]:
        """Its own examples, each left out in turn. `asked` has them as a query would be."""
        for chunk in class_scores.chunks(len(rows), len(self.x)):
            part = rows[chunk]
            similarities = self.similarities(asked[part])
            scores = class_scores.class_scores(similarities, self.layout, self.solved, part)
            yield _probes(scores, part, self.layout.classes[part])

    def probe_with(self, queries: np.ndarray, classes: np.ndarray) -> Iterator[Probes]:
        """Other labelled embeddings. One of a class that is not enrolled meets a classmate."""
        order = np.argsort(classes, kind="stable")
        mates = np.roll(order, 1)[np.argsort(order)]
        pairs = queries[:, None], queries[mates, None], self.metric.lengths(queries)[mates, None]
        alike = self.metric.similarities(*pairs)[:, 0, 0]
        alike[(classes[mates] != classes) | (mates == np.arange(len(mates)))] = -np.inf
        for chunk in class_scores.chunks(len(queries), len(self.x)):
            similarities = self.similarities(queries[chunk])
            scores = class_scores.class_scores(similarities, self.layout, self.solved)
            found = _probes(scores, np.arange(len(queries))[chunk], classes[chunk])
            enrolled = found.classes < scores.shape[1]
            yield found._replace(own=np.where(enrolled, found.own, alike[chunk]))


def _probes(scores: np.ndarray, rows: np.ndarray, classes: np.ndarray) -> Probes:
    mine = classes[:, None] == np.arange(scores.shape[1])
    own = scores.max(1, where=mine, initial=-np.inf)
    rivals = class_scores.best_classes(np.where(mine, -np.inf, scores), RIVALS)
    return Probes(rows, classes, own, *rivals)


def cross_validated(
    fit: Callable[[np.ndarray], Metric],
    x: np.ndarray,
    asked: np.ndarray,
    layout: Layout,
    everything: bool = False,
) -> tuple[Probes, Probes, float]:
    """Strangers; members; and the factor by which the metric stretches distances between classes.

    `fit` gives the metric of some rows. Unless `everything` is wanted, a sample does.
    """
    classes, count = layout.classes, len(layout.counts)
    folds = _FOLDS if everything else min(-(-_FOLDS * _ENOUGH_CLASSES // count), _FOLDS)
    share = 1 if everything else _ENOUGH_PROBES / (len(x) * folds / _FOLDS)
    sampled = np.random.default_rng(0).random(len(x)) < share
    sampled |= layout.places == 0
    # Never the fold that hides the class, so that every example has its turn as a member.
    turns = (classes + 1 + layout.places % (_FOLDS - 1)) % _FOLDS
    strangers, members, plain = [], [], fit(np.arange(0))
    distances = np.full(2, 1e-6)
    for fold in range(folds):
        hidden, absent = classes % _FOLDS == fold, (turns == fold) & (layout.counts[classes] > 1)
        if not (hidden | absent).any():
            continue
        scorer = Scorer.under(fit(layout.order[~(hidden | absent)[layout.order]]), x, layout)
        found = joined(scorer.probe(asked, np.flatnonzero((hidden | absent) & sampled)))
        strangers.append(found.where(hidden[found.rows]))
        members.append(found.where(absent[found.rows]))
        rival_rows = layout.order[layout.starts[strangers[-1].rivals[:, 0]]]
        if count > 1 and len(rival_rows):
            a, b = asked[strangers[-1].rows], x[rival_rows]
            for place, metric in enumerate((scorer.metric, plain)):
                alike = metric.similarities(a[:, None], b[:, None], metric.lengths(b)[:, None])
                distances[place] += np.sum(1 - alike)
    return joined(strangers), joined(members), float(distances[0] / distances[1])
