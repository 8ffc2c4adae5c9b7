"""A trained classifier of images."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import traverse_util

from fewshot_jax import mcr
from fewshot_jax._runtime import storage
from fewshot_jax._runtime.arrays import namespace, widened
from fewshot_jax.embedding import exporting
from fewshot_jax.embedding.members import Members
from fewshot_jax.embedding.model import Model
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import confidence
from fewshot_jax.evaluation.calibration import log_softmax, rate_or_default
from fewshot_jax.open_set.strangers import Neighbourhoods


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Classifier(Model):
    """Names one of `class_names`. Its head is "hscore" or "logloss"."""

    sharpness: float | None = None
    neighbourhoods: Neighbourhoods | None = None
    members: Members | None = None  # in their place, on a pretrained backbone
    # Format 1 has none of those, and calls an image known from this probability on.
    known_threshold: float = 0.0

    def class_scores(self, features: np.ndarray) -> np.ndarray:
        """(n, classes) before calibration: logits, or the paper's posterior made like them."""
        if self.head == "hscore":
            posterior = mcr.posterior(features, mcr.LabelModel(**self.head_arrays))
            # A logarithm for what is well above chance, which also takes negative entries.
            return namespace(posterior).arcsinh(widened(posterior) * len(self.class_names))
        return features @ self.head_arrays["table"].T + self.head_arrays["bias"]

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """(n, classes) distributions from embeddings."""
        if self.sharpness is not None:
            return confidence.probabilities(self.class_scores(features), self.sharpness)
        if self.head == "hscore":
            return mcr.onto_simplex(mcr.posterior(features, mcr.LabelModel(**self.head_arrays)))
        return namespace(features).exp(log_softmax(self.class_scores(features)))

    def known(self, features: np.ndarray, false_accept_rate: float | None = None) -> np.ndarray:
        """For each embedding, whether it is of a trained class. The rate is 0.05 by default."""
        rate = rate_or_default(false_accept_rate)
        if self.members:
            return self.members.known(features, rate)
        if self.neighbourhoods is None:
            if false_accept_rate is not None:
                raise FewshotError(
                    f"{self.name} has format 1, which knows no false-accept rate. Train it again."
                )
            second, best = namespace(features).sort(self.probabilities(features))[:, -2:].T
            return (best >= self.known_threshold) & (best > second)
        return self.neighbourhoods.known(features, self.class_scores(features).argmax(1), rate)

    def predict_proba(self, images: Any) -> np.ndarray:
        """(n, classes) distributions, with columns in the order of `class_names`."""
        return self.probabilities(self.embed(images))

    def predict(self, images: Any) -> np.ndarray:
        """The best class of each image: a number if the classes are numbers, or else its name."""
        names = np.array(self.class_names)
        return (names.astype(int) if self.has_numbered_classes else names)[
            self.predict_proba(images).argmax(1)
        ]

    def export_answers(
        self, path: str | os.PathLike[str], *, false_accept_rate: float | None = None
    ) -> None:
        """Write its answers as a `jax.export` file, which runs without this package."""

        def answer(features: Any) -> Any:
            chances = self.probabilities(features)
            known = self.known(features, false_accept_rate)
            return chances, chances.argmax(1), chances.max(1), known

        encoder = exporting.of_images(self)
        exporting.write(path, exporting.answering(encoder, answer, self.class_names))

    def _own_header(self) -> dict[str, Any]:
        return {"sharpness": self.sharpness, "known_threshold": self.known_threshold}

    def to_parts(self) -> tuple[dict[str, Any], storage.Arrays]:
        header, arrays = super().to_parts()
        own = {
            "neighbourhoods": self.neighbourhoods._asdict() if self.neighbourhoods else {},
            "members": self.members.arrays if self.members else {},
        }
        return header, arrays | traverse_util.flatten_dict(own, sep="/")
