"""What is wrong with a gallery, found by leaving each example out in turn."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from fewshot_jax.gallery.examples import Examples, Label
from fewshot_jax.open_set import class_scores
from fewshot_jax.open_set.class_scores import Layout, Scorer
from fewshot_jax.open_set.crops import Crops
from fewshot_jax.open_set.cross_validation import HeldOut, cross_validated
from fewshot_jax.open_set.rule import ModelTraits

# A copy lies this much nearer than an example's nearest neighbour typically does, or all but on it.
_COPY_SHARE, _COPY_DISTANCES = 0.1, (1e-4, 0.01)
_ENOUGH_EXAMPLES, _ENOUGH_ACCURACY = 3, 0.8


class Suspect(NamedTuple):
    name: str
    label: Label
    looks_like: Label
    margin: float  # by which that class outscores its own
    row: int
    nearest: int  # the row of that class's nearest example


class Confusion(NamedTuple):
    classes: tuple[Label, Label]
    mistakes: int  # in either direction


class Duplicate(NamedTuple):
    names: tuple[str, str]
    similarity: float
    rows: tuple[int, int]


class WeakClass(NamedTuple):
    label: Label
    examples: int
    accuracy: float | None


@dataclass(frozen=True)
class Audit:
    """Each list has the worst first. Only classes of two or more examples can be tested."""

    accuracy: float | None
    tested: int
    suspects: list[Suspect]
    confused: list[Confusion]
    duplicates: list[Duplicate]
    needs_examples: list[WeakClass]
    images: np.ndarray | None = field(default=None, repr=False, compare=False)


def _suspects(
    examples: Examples, labels: list[Label], wrong: HeldOut, plain: Scorer
) -> list[Suspect]:
    found = []
    for row, own, rival, score in zip(
        wrong.rows.tolist(), wrong.own, wrong.rival, wrong.rival_score, strict=True
    ):
        rows = plain.layout.rows(rival)
        alike = plain.metric.similarities(plain.x[[row]], plain.x[rows], plain.solved.lengths[rows])
        about = examples.names[row], examples.labels[row], labels[rival]
        found.append(Suspect(*about, float(score - own), row, int(rows[alike.argmax()])))
    return sorted(found, key=lambda suspect: -suspect.margin)


def _duplicates(names: list[str], plain: Scorer) -> list[Duplicate]:
    count = len(names)
    nearest, distances = np.zeros(count, int), np.zeros(count)
    for chunk in class_scores.chunks(count, count):
        alike = plain.similarities(plain.x[chunk])
        np.fill_diagonal(alike[:, chunk], -np.inf)
        nearest[chunk], distances[chunk] = alike.argmax(1), 1 - alike.max(1)
    # The upper quartile is still no copy's distance when most examples have one.
    close = distances < np.clip(_COPY_SHARE * np.sort(distances)[3 * count // 4], *_COPY_DISTANCES)
    pairs = {
        (int(min(row, nearest[row])), int(max(row, nearest[row]))): min(
            float(1 - distances[row]), 1
        )
        for row in np.flatnonzero(close)
    }
    found = [Duplicate((names[a], names[b]), alike, (a, b)) for (a, b), alike in pairs.items()]
    return sorted(found, key=lambda duplicate: -duplicate.similarity)


def audit(
    examples: Examples, labels: list[Label], x: np.ndarray, classes: np.ndarray, traits: ModelTraits
) -> Audit:
    layout = Layout(classes)
    crops = Crops.of(x, examples.columns.get("views"), classes)
    merged = crops.merged() if crops else x
    metric = partial(traits.metric, merged, layout, crops)
    tested = cross_validated(metric, merged, x, layout, everything=True)[1]
    wrong = tested.where(tested.own <= tested.rival_score)
    plain = Scorer.under(metric(np.arange(0)), x, layout)

    pairs = Counter(map(tuple, np.sort([wrong.classes, wrong.rival], 0).T.tolist()))
    right = 1 - np.bincount(wrong.classes, minlength=len(labels)) / layout.counts
    weak = [
        WeakClass(label, int(count), float(share) if count > 1 else None)
        for label, count, share in zip(labels, layout.counts, right, strict=True)
        if count < _ENOUGH_EXAMPLES or share < _ENOUGH_ACCURACY
    ]
    return Audit(
        accuracy=1 - len(wrong.rows) / len(tested.rows) if len(tested.rows) else None,
        tested=len(tested.rows),
        suspects=_suspects(examples, labels, wrong, plain),
        confused=[Confusion((labels[a], labels[b]), n) for (a, b), n in pairs.most_common()],
        duplicates=_duplicates(examples.names, plain),
        needs_examples=sorted(weak, key=lambda each: (each.accuracy or 0, each.examples)),
        images=examples.columns.get("images"),
    )
