"""A gallery's rule: fitted once to its examples, then applied to each query on its own."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from fewshot_jax.evaluation.calibration import Calibration, require_rate
from fewshot_jax.open_set import class_scores, probes
from fewshot_jax.open_set.class_scores import Layout, Solved
from fewshot_jax.open_set.decision import GRID, Decision, Prior, Statistic, decide
from fewshot_jax.open_set.metric import Learned, Metric, Whitened, whitened
from fewshot_jax.open_set.probes import Scorer
from fewshot_jax.open_set.views import Views

# Raise this when a rule's arrays change their meaning: stored ones are then fitted again.
REVISION = 1


class Encoder(NamedTuple):
    """What a rule can know of the model behind the embeddings. Plain vectors have neither."""

    calibration: Calibration | None = None
    head: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None  # unless it is the cosine

    @classmethod
    def of(cls, model: Any) -> Self:
        return cls(model.calibration, model.compare if model.head in ("l1", "l2") else None)

    def _scale(self, width: int) -> Callable[[np.ndarray], np.ndarray]:
        """From the model's scores to those of a cosine."""
        if not self.head:
            return lambda scores: scores
        assert self.calibration
        equal = float(self.head(*np.zeros((2, 1, 1, width), np.float32)).item())
        unrelated = float(self.calibration.best_stranger(1, np.array(0.5)))
        return lambda scores: 1 - (equal - scores) / max(abs(equal - unrelated), 1e-6)

    def metric(
        self, x: np.ndarray, layout: Layout, views: Views | None, rows: np.ndarray
    ) -> Metric:
        if not (head := self.head):
            return whitened(x, layout.classes, rows, views)
        scale = self._scale(x.shape[1])
        return Learned(lambda queries, support: scale(head(queries, support)))

    def prior(self, classes: int, width: int, stretch: float) -> Prior | None:
        if not self.calibration:
            return None
        strangers = self.calibration.best_stranger(self.calibration.look_alike * classes, GRID)
        both = np.stack([strangers, self.calibration.classmate(GRID)])
        strangers, members = 1 - stretch * (1 - self._scale(width)(both))
        return Prior(strangers, members, self.calibration.trust)


class Matches(NamedTuple):
    """For each query, its best classes in order."""

    classes: np.ndarray  # (n, count)
    confidences: np.ndarray  # (n, count)
    nearest: np.ndarray  # (n, count) the nearest example of each
    known: np.ndarray  # (n,)
    fit: np.ndarray  # (n,) what `known` is a threshold on


class Verdict(NamedTuple):
    scores: np.ndarray  # (n, classes)
    best: np.ndarray  # (n, some) the best classes, in order
    known: np.ndarray  # (n,)
    confidences: np.ndarray  # (n, some)
    fit: np.ndarray  # (n,)


class Rule(NamedTuple):
    scorer: Scorer
    statistic: Statistic
    decision: Decision
    views: Views | None

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        classes: np.ndarray,
        encoder: Encoder,
        others: tuple[np.ndarray, np.ndarray] | None = None,
        parts: np.ndarray | None = None,
    ) -> Self:
        """To embeddings of classes 0, 1, …; `others` are more, with classes, to calibrate on.

        `parts` (n, views, width) are further views of each example, or zeros.
        """
        layout, views = Layout(classes), Views.of(x, parts, classes)
        asked, x = x, views.merged() if views else x
        metric = partial(encoder.metric, x, layout, views)
        strangers, members, stretch = probes.cross_validated(metric, x, asked, layout)
        scorer = Scorer.under(metric(layout.order), x, layout)
        if others:
            more = list(scorer.probe_with(*others))
            strangers, members = (probes.joined([each, *more]) for each in (strangers, members))
        prior = encoder.prior(len(layout.counts), x.shape[1], stretch)
        tightness = class_scores.tightness(layout, scorer.solved)
        return cls(scorer, *decide(strangers, members, tightness, prior), views)

    def match(self, queries: np.ndarray, false_accept_rate: float, count: int = 1) -> Matches:
        require_rate(false_accept_rate)
        count = min(count, len(self.scorer.layout.counts))
        chunks = class_scores.chunks(max(len(queries), 1), len(self.scorer.x))
        parts = (self._match(queries[chunk], false_accept_rate, count) for chunk in chunks)
        return Matches(*map(np.concatenate, zip(*parts, strict=True)))

    def judge(self, similarities: np.ndarray, false_accept_rate: float, count: int = 1) -> Verdict:
        """From queries' similarities to the examples. JAX can trace it."""
        every = class_scores.class_scores(similarities, self.scorer.layout, self.scorer.solved)
        best, scores = class_scores.best_classes(every, max(count, 1 + probes.RIVALS))
        fit = self.statistic(best[:, 0], scores)
        return Verdict(every, best, *self.decision(fit, scores, false_accept_rate), fit)

    def _match(self, queries: np.ndarray, false_accept_rate: float, count: int) -> Matches:
        layout, similarities = self.scorer.layout, self.scorer.similarities(queries)
        _, best, known, confidences, fit = self.judge(similarities, false_accept_rate, count)
        best = best[:, :count]
        places = np.minimum(
            np.arange(layout.counts[best].max(initial=1)), layout.counts[best, None] - 1
        )
        rows = layout.order[layout.starts[best, None] + places]
        closest = similarities[np.arange(len(rows))[:, None, None], rows].argmax(2, keepdims=True)
        nearest = np.take_along_axis(rows, closest, 2)[..., 0]
        return Matches(best, confidences[:, :count], nearest, known, fit)

    def arrays(self) -> dict[str, np.ndarray]:
        parts = [self.scorer.solved, self.statistic, self.decision, self.scorer.metric]
        fields = {name: value for part in parts for name, value in part._asdict().items()}
        fields |= {"kept": self.views.kept} if self.views else {}
        return {name: value for name, value in fields.items() if not callable(value)}

    @classmethod
    def restore(
        cls,
        x: np.ndarray,
        classes: np.ndarray,
        encoder: Encoder,
        arrays: Mapping[str, np.ndarray],
        parts: Any,
    ) -> Self:
        def fields(kind: type[Solved | Statistic | Decision | Whitened]) -> list[np.ndarray]:
            return [arrays[name] for name in kind._fields]

        layout = Layout(classes)
        metric = (
            encoder.metric(x, layout, None, layout.order)
            if encoder.head
            else Whitened(*fields(Whitened))
        )
        views = Views(x, parts, arrays["kept"]) if "kept" in arrays else None
        scorer = Scorer(metric, views.merged() if views else x, layout, Solved(*fields(Solved)))
        return cls(scorer, Statistic(*fields(Statistic)), Decision(*fields(Decision)), views)
