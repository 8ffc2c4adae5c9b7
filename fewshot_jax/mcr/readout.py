"""From linear scores to probabilities, and the scores that suit that step best.

Least squares is charged for scores beyond 0 and 1, though the projection onto the simplex cuts them
off. That hides classes that lie between others, and costs five points on MNIST. The sparsemax loss
(Martins and Astudillo, 2016) is least squares wherever nothing is cut off, and has no such charge.
"""

from typing import NamedTuple

import numpy as np

from fewshot_jax._runtime.arrays import namespace
from fewshot_jax.mcr.canonical import Spectrum
from fewshot_jax.mcr.rows import Labelled, Rows

_PENALTY = 0.25  # of a row's mean squared length, against the loss summed over rows
_ITERATIONS = 100


def onto_simplex(scores: np.ndarray) -> np.ndarray:
    # Optax's projection would compile for every new number of rows, and in float32.
    excess = namespace(scores).sort(scores)[:, ::-1].cumsum(1) - 1
    level = (excess / np.arange(1, scores.shape[1] + 1)).max(1, keepdims=True)
    return (scores - level).clip(0)


class Readout(NamedTuple):
    mean: np.ndarray  # (k,)
    slopes: np.ndarray  # (k, classes)
    intercepts: np.ndarray  # (classes,)

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return onto_simplex((features - self.mean) @ self.slopes + self.intercepts)


def penalty(rows: Rows, spectrum: Spectrum) -> float:
    """The ridge of `refined`. The one that suits least squares is too large for its loss."""
    return _PENALTY * spectrum.variances.sum() / rows.count


def refined(rows: Labelled, spectrum: Spectrum) -> Readout:
    """Minimise that convex loss over the directions of `spectrum`, from the closed form."""
    from scipy.optimize import minimize

    ridge = penalty(rows, spectrum)
    whitening = spectrum.whitening(ridge)
    white = np.c_[rows.centred @ whitening, np.ones(len(rows.centred))]
    penalties = np.r_[ridge / (spectrum.variances + ridge), 0][:, None]
    start = np.r_[(rows.class_means @ whitening).T * rows.prior, rows.prior[None]]
    own = np.arange(len(white)), rows.classes

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        table = flat.reshape(start.shape)
        scores = white @ table
        errors = onto_simplex(scores)
        each = np.sum(errors * (scores - errors / 2), 1) - scores[own] + 0.5
        errors[own] -= 1
        gradient = white.T @ (rows.shares[:, None] * errors) + penalties * table
        return rows.shares @ each + np.sum(penalties * table**2) / 2, gradient.ravel()

    options = {"maxiter": _ITERATIONS, "ftol": 1e-6, "gtol": 1e-7}
    found = minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    table = found.x.reshape(start.shape)
    return Readout(rows.mean, rows.widened(whitening @ table[:-1]), table[-1])
