"""A gallery's rule: fitted once to its examples, then applied to each query on its own."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from fewshot_jax._runtime.arrays import namespace, unit_rows
from fewshot_jax.evaluation.calibration import Calibration, require_rate
from fewshot_jax.open_set import class_scores, confidence, cross_validation
from fewshot_jax.open_set.class_scores import Layout, Scorer, Solved
from fewshot_jax.open_set.confidence import ClassMeans, Evidence, Summary
from fewshot_jax.open_set.crops import Crops
from fewshot_jax.open_set.cross_validation import HeldOut
from fewshot_jax.open_set.metric import Learned, Metric, Prior, Whitened, whitened

# Raise this when a rule's arrays change their meaning: stored ones are then fitted again.
REVISION = 2
_MAX_CALIBRATION_EXAMPLES = 1000
# Two embeddings of one input differ by less than this squared distance. A pretrained backbone
# may run at a low precision.
_ROUNDING, _BACKBONE_ROUNDING = 4e-6, 1e-3
_TIE = 0.99  # A runner-up with this share of the best class's confidence ties with it.


class ModelTraits(NamedTuple):
    """What a rule can know of the model behind the embeddings. Plain vectors have none of it."""

    calibration: Calibration | None = None
    head: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None  # unless it is the cosine
    pretrained: bool = False  # a backbone that nobody has trained further
    prior: Prior | None = None  # of the metric

    @classmethod
    def of(cls, model: Any) -> Self:
        if model.backbone and not model.stored_arrays():
            return cls(pretrained=True, prior=Prior.of(model))
        head = model.compare if model.head in ("l1", "l2") else None
        return cls(model.calibration, head, prior=Prior.of(model))

    def _as_cosines(self, width: int) -> Callable[[np.ndarray], np.ndarray]:
        """Rescales a head's scores to 1 for equal embeddings and 0 for typical strangers."""
        if not self.head:
            return lambda scores: scores
        assert self.calibration
        equal = float(self.head(*np.zeros((2, 1, 1, width), np.float32)).item())
        unrelated = float(self.calibration.impostor(0.5))
        return lambda scores: 1 - (equal - scores) / max(abs(equal - unrelated), 1e-6)

    def metric(
        self, x: np.ndarray, layout: Layout, crops: Crops | None, rows: np.ndarray
    ) -> Metric:
        if not (head := self.head):
            return whitened(x, layout.classes, rows, crops, self.prior)
        scale = self._as_cosines(x.shape[1])
        return Learned(lambda queries, support: scale(head(queries, support)))

    def typical_scores(self, width: int) -> np.ndarray:
        """Of a typical and a poor pair of classmates, and a typical and a close pair of others."""
        if not self.calibration:
            return np.full(4, np.nan)
        scores = self.calibration.classmate([0.5, 0.15]), self.calibration.impostor([0.5, 0.02])
        return self._as_cosines(width)(np.concatenate(scores))


class Matches(NamedTuple):
    """For each query, its best classes in order."""

    classes: np.ndarray  # (n, count)
    confidences: np.ndarray  # (n, count)
    nearest: np.ndarray  # (n, count) the nearest example of each
    known: np.ndarray  # (n,)


class Rule(NamedTuple):
    scorer: Scorer
    crops: Crops | None
    means: ClassMeans
    summary: Summary
    shown: Evidence | None = None  # of the strangers among the calibration examples
    weights: confidence.Weights | None = None  # to try in place of the shipped network's

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        classes: np.ndarray,
        traits: ModelTraits,
        others: tuple[np.ndarray, np.ndarray] | None = None,
        parts: np.ndarray | None = None,
    ) -> Self:
        """To embeddings of classes 0, 1, …; `parts` (n, crops, width) are their crops, or zeros.

        `others` are more embeddings with their classes, to calibrate on. A larger number is a
        class that is not enrolled, and −1 is no class at all.
        """
        layout, crops = Layout(classes), Crops.of(x, parts, classes)
        asked, x = x, crops.merged() if crops else x
        metric = partial(traits.metric, x, layout, crops)
        strangers, members = cross_validation.cross_validated(metric, x, asked, layout)
        scorer = Scorer.under(metric(layout.order), x, layout)
        shown, shown_scores = x[:0], np.zeros(0)
        if others:
            some = np.random.default_rng(0).permutation(len(others[0]))[:_MAX_CALIBRATION_EXAMPLES]
            more = cross_validation.scored(scorer, others[0][some], others[1][some])
            members = HeldOut.joined([members, more])
            outsiders = more.where((more.classes < 0) | (more.classes >= len(layout.counts)))
            shown, shown_scores = others[0][some[outsiders.rows]], outsiders.rival_score
        means = ClassMeans.of(x, layout)
        model = traits.pretrained, traits.typical_scores(x.shape[1])
        summary = Summary.of(means, *model, members.own, strangers.rival_score, shown_scores)
        rule = cls(scorer, crops, means, summary)
        return rule._replace(shown=rule.evidence(shown)) if len(shown) else rule

    def _ranked(self, queries: Any, count: int) -> tuple[Any, Any, Any, Evidence]:
        """Every class's score, the best classes, their nearest examples, and the evidence."""
        similarities = self.scorer.similarities(queries)
        every = self.scorer.class_scores(similarities)
        best, scores = class_scores.best_classes(every, max(count, confidence.RANKS))
        nearest = self.scorer.nearest(similarities, best[:, :count])
        closest = namespace(queries).take_along_axis(similarities, nearest[:, :1], 1)[:, 0]
        lengths = self.scorer.log_lengths(queries, nearest[:, 0])
        evidence = Evidence.of(queries, best, scores, closest, lengths, self.means, self.summary)
        return every, best, nearest, evidence

    def evidence(self, queries: np.ndarray) -> Evidence:
        """What the network is told of each query."""
        chunks = class_scores.chunks(len(queries), len(self.scorer.x))
        parts = (self._ranked(queries[chunk], 1)[-1] for chunk in chunks)
        return Evidence(*map(np.concatenate, zip(*parts, strict=True)))

    def judge(self, queries: Any, false_accept_rate: float, count: int = 1) -> tuple[Any, Matches]:
        """Every class's score, and the matches, for one batch. JAX can trace it."""
        xp, weights = namespace(queries), self.weights or confidence.shipped()
        every, best, nearest, evidence = self._ranked(queries, count)
        # However strict the rate, an enrolled input is no stranger.
        examples = xp.take(self.crops.whole if self.crops else self.scorer.x, nearest[:, 0], axis=0)
        gaps = unit_rows(queries) - unit_rows(examples)
        rounding = _BACKBONE_ROUNDING if self.summary.pretrained else _ROUNDING
        enrolled = xp.vecdot(gaps, gaps) < rounding
        chances = confidence.confidences(weights, self.summary, evidence, enrolled)
        least = confidence.threshold(weights, self.summary, self.shown, false_accept_rate)
        known = (enrolled | (chances[:, 0] > least)) & (chances[:, 1] < _TIE * chances[:, 0])
        return every, Matches(best[:, :count], chances[:, :count], nearest, known)

    def match(self, queries: np.ndarray, false_accept_rate: float, count: int = 1) -> Matches:
        """The `count` best classes of any number of queries, in bounded memory."""
        require_rate(false_accept_rate)
        count = min(count, len(self.scorer.layout.counts))
        chunks = class_scores.chunks(max(len(queries), 1), len(self.scorer.x))
        parts = (self.judge(queries[chunk], false_accept_rate, count)[1] for chunk in chunks)
        return Matches(*map(np.concatenate, zip(*parts, strict=True)))

    def arrays(self) -> dict[str, np.ndarray]:
        """What `restore` needs besides the examples. None of it depends on the network."""
        parts = [self.scorer.solved, self.scorer.metric, self.summary, self.shown]
        fields = {name: value for part in parts if part for name, value in part._asdict().items()}
        if self.crops:
            fields["kept"] = self.crops.kept
        return {name: value for name, value in fields.items() if not callable(value)}

    @classmethod
    def restore(
        cls,
        x: np.ndarray,
        classes: np.ndarray,
        traits: ModelTraits,
        arrays: Mapping[str, np.ndarray],
        parts: Any,
    ) -> Self:
        def stored(kind: Any) -> Any:
            return kind(*(arrays[name] for name in kind._fields))

        layout = Layout(classes)
        metric = traits.metric(x, layout, None, layout.order) if traits.head else stored(Whitened)
        crops = Crops(x, parts, arrays["kept"]) if "kept" in arrays else None
        scorer = Scorer(metric, crops.merged() if crops else x, layout, stored(Solved))
        shown = stored(Evidence) if "inputs" in arrays else None
        return cls(scorer, crops, ClassMeans.of(scorer.x, layout), stored(Summary), shown)
