"""How members and strangers score in a gallery, found by cross-validation on its own examples.

An example stands in for a stranger when its class is held out, and for a member when only itself
is. Either way, what is held out is also kept out of the metric's fit, which would flatter it.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np

from fewshot_jax.open_set import class_scores
from fewshot_jax.open_set.class_scores import Layout, Scorer
from fewshot_jax.open_set.metric import Metric

# An audit judges single examples, so it holds little out at once. A rule needs only quantiles.
_AUDIT_FOLDS, _SAMPLE_FOLDS = 8, 4
# A sample stops at about this many classes and examples, which bounds the work in any gallery.
_SAMPLE_CLASSES, _SAMPLE_EXAMPLES = 128, 384
# Among this many classes, strangers meet only those whose means are among the nearest to one.
_MANY_CLASSES, _SHORTLIST = 4000, 3


class HeldOut(NamedTuple):
    """The scores of labelled embeddings that the gallery does not hold."""

    rows: np.ndarray  # (n,) which embeddings these are
    classes: np.ndarray  # (n,)
    own: np.ndarray  # (n,) the score of the own class; −∞ where that has no other example
    rival: np.ndarray  # (n,) the best other class
    rival_score: np.ndarray  # (n,) −∞ where there is no other class

    @classmethod
    def of(cls, scores: np.ndarray, rows: np.ndarray, classes: np.ndarray) -> Self:
        """From (n, classes) scores. A class number that is not the gallery's is a stranger's."""
        is_own = classes[:, None] == np.arange(scores.shape[1])
        own = scores.max(1, where=is_own, initial=-np.inf)
        others = np.where(is_own, -np.inf, scores)
        return cls(rows, classes, own, others.argmax(1), others.max(1))

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, wanted: np.ndarray) -> Self:
        return type(self)(*(field[wanted] for field in self))


def _left_out(scorer: Scorer, queries: np.ndarray, rows: np.ndarray) -> HeldOut:
    parts = []
    for chunk in class_scores.chunks(len(rows), len(scorer.x)):
        part = rows[chunk]
        scores = scorer.class_scores(scorer.similarities(queries[chunk]), part)
        parts.append(HeldOut.of(scores, part, scorer.layout.classes[part]))
    return HeldOut.joined(parts)


def _left_out_among_many(
    metric: Metric,
    x: np.ndarray,
    layout: Layout,
    queries: np.ndarray,
    rows: np.ndarray,
    are_strangers: np.ndarray,
) -> HeldOut:
    """`_left_out`, in a gallery of only these rows' classes and the strangers' likely rivals."""
    means = np.stack([x[each].mean(0) for each in np.split(layout.order, layout.starts[1:])])
    alike = metric.similarities(queries[are_strangers], means, metric.lengths(means))
    listed = class_scores.best_classes(alike, 1 + _SHORTLIST)[0]
    numbers = np.union1d(listed, layout.classes[rows])
    kept = np.flatnonzero(np.isin(layout.classes, numbers))
    scorer = Scorer.under(metric, x[kept], Layout(np.searchsorted(numbers, layout.classes[kept])))
    found = _left_out(scorer, queries, np.searchsorted(kept, rows))
    return found._replace(rows=rows, classes=layout.classes[rows], rival=numbers[found.rival])


def cross_validated(
    fit: Callable[[np.ndarray], Metric],
    x: np.ndarray,
    asked: np.ndarray,
    layout: Layout,
    everything: bool = False,
) -> tuple[HeldOut, HeldOut]:
    """The examples `x` as strangers, and as members. Unless `everything` is wanted, a sample does.

    `fit` gives the metric of some rows, and `asked` has the examples as queries would be.
    """
    classes, rng = layout.classes, np.random.default_rng(0)
    folds = _AUDIT_FOLDS if everything else _SAMPLE_FOLDS
    used = folds if everything else min(-(-folds * _SAMPLE_CLASSES // len(layout.counts)), folds)
    # Never the fold that holds out the class, so that every example has its turn as a member.
    turns = (classes + 1 + layout.places % (folds - 1)) % folds
    strangers, members = [], []
    for fold in range(used):
        as_stranger = classes % folds == fold
        as_member = (turns == fold) & (layout.counts[classes] > 1)
        held_out = as_stranger | as_member
        if not held_out.any():
            continue
        rows = np.flatnonzero(held_out)
        if not everything:
            # The first few examples of each class go first, so that no class fills the sample.
            rows = rows[np.lexsort((rng.random(len(rows)), layout.places[rows] >= folds))]
            rows = rows[: 2 * _SAMPLE_EXAMPLES // used]
        metric = fit(layout.order[~held_out[layout.order]])
        if everything or len(layout.counts) < _MANY_CLASSES:
            found = _left_out(Scorer.under(metric, x, layout), asked[rows], rows)
        else:
            found = _left_out_among_many(metric, x, layout, asked[rows], rows, as_stranger[rows])
        strangers.append(found.where(as_stranger[rows]))
        members.append(found.where(as_member[rows]))
    return HeldOut.joined(strangers), HeldOut.joined(members)


def scored(scorer: Scorer, x: np.ndarray, classes: np.ndarray) -> HeldOut:
    """Embeddings from outside the gallery.

    One of a class that is not enrolled shows how a member would score against one classmate.
    """
    rows, parts = np.arange(len(x)), []
    for chunk in class_scores.chunks(len(x), len(scorer.x)):
        scores = scorer.class_scores(scorer.similarities(x[chunk]))
        parts.append(HeldOut.of(scores, rows[chunk], classes[chunk]))
    found = HeldOut.joined(parts)
    order = np.argsort(classes, kind="stable")
    mates = np.roll(order, 1)[np.argsort(order)]
    pairs = x[:, None], x[mates, None], scorer.metric.lengths(x)[mates, None]
    paired = (classes >= len(scorer.layout.counts)) & (classes[mates] == classes) & (mates != rows)
    own = np.where(paired, scorer.metric.similarities(*pairs)[:, 0, 0], found.own)
    return found._replace(own=own)
