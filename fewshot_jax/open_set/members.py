"""What a classifier on a frozen backbone calls known: a gallery's rule, on some training images."""

from functools import cached_property
from typing import Self

import jax
import numpy as np

from fewshot_jax._runtime.arrays import unit_rows
from fewshot_jax._runtime.storage import Arrays
from fewshot_jax.open_set import rule
from fewshot_jax.open_set.class_scores import Layout
from fewshot_jax.open_set.rule import Encoder, Rule

_ROWS, _MIN_A_CLASS = 2000, 5


class Members:
    def __init__(self, **arrays: np.ndarray) -> None:
        self.arrays = arrays

    def _asdict(self) -> Arrays:
        return self.arrays

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> Self:
        classes = np.unique(labels, return_inverse=True)[1]
        order = np.random.default_rng(0).permutation(len(classes))
        rows = order[
            Layout(classes[order]).places < max(_ROWS // (classes.max() + 1), _MIN_A_CLASS)
        ]
        own = {"x": unit_rows(features[rows]).astype(np.float16), "classes": classes[rows]}
        return cls(**own | cls(**own)._rule.arrays() | {"revision": np.array(rule.REVISION)})

    @cached_property
    def _rule(self) -> Rule:
        given = self.arrays["x"].astype(np.float32), self.arrays["classes"], Encoder()
        if self.arrays.get("revision") == rule.REVISION:
            return Rule.restore(*given, self.arrays, None)
        return Rule.fit(*given)

    def known(self, features: np.ndarray, _: np.ndarray, false_accept_rate: float) -> np.ndarray:
        frozen, fitted = unit_rows(features[:, : self.arrays["x"].shape[1]]), self._rule
        if isinstance(frozen, jax.core.Tracer):  # For an export, whose batch cannot be cut up.
            similarities = fitted.scorer.similarities(frozen)  # type: ignore[arg-type]
            return fitted.judge(similarities, false_accept_rate).known
        return fitted.match(frozen, false_accept_rate).known
