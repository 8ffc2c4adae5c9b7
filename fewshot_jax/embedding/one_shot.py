"""A trained model that compares images."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fewshot_jax._runtime.arrays import namespace
from fewshot_jax.embedding import batches
from fewshot_jax.embedding.model import Model
from fewshot_jax.evaluation.calibration import Calibration


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class OneShotModel(Model):
    """Says how alike two images are. Its head is "cosine", "l1" or "l2"."""

    calibration: Calibration | None = None

    def compare(self, queries: np.ndarray, support: np.ndarray) -> np.ndarray:
        """Scores (e, n, m) between embeddings (e, n, width) and (e, m, width), for e episodes."""
        if self.head == "cosine":  # The embeddings have unit length already.
            return queries @ support.mT
        scores = batches.compare_episodes(self.head, self.head_arrays, queries, support)
        return namespace(queries).asarray(scores)

    def scores(self, queries: Any, support: Any) -> np.ndarray:
        """(queries, support) scores between two sets of images; higher is more alike."""
        return self.compare(self.embed(queries)[None], self.embed(support)[None])[0]

    def _own_header(self) -> dict[str, Any]:
        return {"calibration": self.calibration and asdict(self.calibration)}
