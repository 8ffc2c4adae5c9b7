"""From the closed form to probabilities: the cross-entropy under a ridge, and a temperature."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from fewshot_jax.evaluation.calibration import log_softmax
from fewshot_jax.mcr.canonical import LinearMap, Spectrum
from fewshot_jax.mcr.rows import Labelled

_TYPICAL_ROWS = 300  # With this many, the ridge is in proportion to the columns' redundancy.
_PASSES, _MEMORY, _TOLERANCE = 100, 10, 1e-3
_LEAST_DOUBT = 0.1  # as a share of the loss. At the minimum, it is seldom less.
_LARGE = 10**6  # products in a pass over the rows, from which float32 saves time
_LOGITS_LEFT_OUT, _MAX_SHARPNESS = 500_000, 10
_SHARPNESS_SPREAD = 0.5  # of the prior on its logarithm


def _penalty(data: Labelled, variances: np.ndarray, class_means: np.ndarray) -> float:
    """The ridge on the logits: a prior that weights are of size 1 in units of the noise."""
    if not len(variances):
        return 0.0
    count, columns = data.count, len(data.spread)
    means = np.sqrt(data.prior)[:, None] * class_means
    # The covariance within classes. The total covariance counts as one more observation of it.
    freedom = max(count - len(data.prior), 0) + 1
    within = ((count + 1) * np.diag(variances) - count * means.T @ means) / freedom
    noise = min(np.trace(within), variances.sum()) / columns
    # Columns that move together, as pixels do, are fewer in effect: (tr Σ)² / tr Σ², once the part
    # that sampling adds is taken off. They need a larger ridge, and more so with more rows.
    redundancy = columns * (np.sum(within**2) / np.trace(within) ** 2 - 1 / freedom)
    growth = np.sqrt(count / _TYPICAL_ROWS)
    return noise * (1 + max(redundancy - 1, 0) * growth) / count


class _Point(NamedTuple):
    table: np.ndarray  # (directions and the intercept, classes)
    loss: float
    gradient: np.ndarray
    curvature: np.ndarray  # about the Hessian's diagonal


def _next_step(at: _Point, history: deque[tuple[np.ndarray, np.ndarray, float]]) -> np.ndarray:
    """L-BFGS's two loops, over earlier steps, their changes of gradient, and their products."""
    step, factors = -at.gradient, []
    for earlier, change, product in reversed(history):
        factors.append(np.vdot(earlier, step) / product)
        step -= factors[-1] * change
    step /= at.curvature
    if history:
        _, change, product = history[-1]
        step *= product / np.vdot(change, change / at.curvature)
    for earlier, change, product in history:
        step += (factors.pop() - np.vdot(change, step) / product) * earlier
    return step


def _minimum(measure: Callable[[np.ndarray], _Point], start: np.ndarray) -> _Point:
    """SciPy's L-BFGS takes no curvature, and with it this one needs a third of the passes."""
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_MEMORY)
    at = measure(start)
    step = _next_step(at, history)
    for _ in range(_PASSES):
        to = measure(at.table + step)
        if not (gain := at.loss - to.loss) >= 0:
            step /= 3
            continue
        change, at = to.gradient - at.gradient, to
        if (product := np.vdot(step, change)) > 0:
            history.append((step, change, product))
        step = _next_step(at, history)
        if max(gain, -np.vdot(step, at.gradient)) <= _TOLERANCE * at.loss:
            break
    return at


def _sharpness(data: Labelled, x: np.ndarray, at: _Point) -> float:
    """The factor on the logits that rows left out bear out, where the ridge made them too timid.

    It is at least 1, because a class of a few rows looks worse than it is once one is left out.
    """
    rows = np.random.default_rng(0).permutation(data.predictable)[
        : _LOGITS_LEFT_OUT // len(data.prior)
    ]
    logits, own = x[rows] @ at.table, (np.arange(len(rows)), data.classes[rows])
    shares = data.shares[rows]
    others = data.classes[rows, None] != np.arange(len(data.prior))
    errors = np.exp(log_softmax(logits)) - ~others
    # One Newton step takes each row's own pull off its logits (Rad and Maleki, 2020).
    pull = x[rows] ** 2 @ (1 / at.curvature)
    pull *= (shares / data.groups.observations[rows])[:, None]
    logits += errors * pull / np.maximum(1 - pull * at.curvature[-1], 1e-6)
    # Where no row is wrong, only the margins say how sure to be: Gaussian log-odds are right if
    # their variance is twice their mean. Few rows may have margins that agree by chance.
    margins = logits[own] - logits.max(1, where=others, initial=-1e9)
    mean = np.average(margins, weights=shares)
    variance = np.average((margins - mean) ** 2, weights=shares)
    likeliest = max(2 * mean / (variance + 4 * mean**2 / data.count + 1e-30), 1)

    def surprise(factor: float) -> float:
        each = np.average(log_softmax(float(factor) * logits)[own], weights=shares)
        return (np.log(factor / likeliest) / _SHARPNESS_SPREAD) ** 2 / 2 - data.count * each

    return minimize_scalar(surprise, bounds=(1, _MAX_SHARPNESS), options={"xatol": 0.02}).x


def fit(data: Labelled, spectrum: Spectrum, sharpen: bool) -> LinearMap:
    """Logits along the spectrum's directions. To `sharpen` them, the rows must be independent."""
    means, classes = spectrum.along(data.class_means), len(data.prior)
    penalty = _penalty(data, spectrum.variances, means)
    dtype = np.float32 if spectrum.scores.size * classes > _LARGE else np.float64
    x = np.concatenate([spectrum.scores, np.ones((len(data.shares), 1))], 1, dtype=dtype)
    shares, own = data.shares.astype(dtype), (np.arange(len(x)), data.classes)
    variances = np.append(spectrum.variances, 1).astype(dtype)[:, None]
    penalties = np.append(np.full(len(variances) - 1, penalty), 1e-12).astype(dtype)[:, None]

    def measure(table: np.ndarray) -> _Point:
        logits = x @ table
        logits -= logits.max(1, keepdims=True)
        own_logits = logits[own]
        # Smaller chances would be denormal numbers, which are slow.
        errors = np.exp(logits.clip(-40, 0, logits), out=logits)
        totals = errors.sum(1)
        errors *= (shares / totals)[:, None]
        errors[own] -= shares
        loss = data.shares @ (np.log(totals) - own_logits) + np.vdot(penalties * table, table) / 2
        gradient = x.T @ errors
        # Half of a class's absolute errors is about its p(1 − p).
        doubt = gradient[-1] / 2 - np.bincount(data.classes, errors[own]).astype(dtype)
        # Where every row is sure, there is almost no curvature, and the next step would be wild.
        doubt = np.maximum(doubt, data.prior * loss * _LEAST_DOUBT, dtype=dtype)
        return _Point(table, loss, gradient + penalties * table, variances * doubt + penalties)

    slopes = (means - means.mean(0)) / (spectrum.variances + penalty * classes)
    at = _minimum(measure, np.vstack([slopes.T, np.log(data.prior)], dtype=dtype))
    factor = _sharpness(data, x, at) if sharpen and len(data.predictable) else 1
    table = factor * at.table.astype(np.float64)
    return LinearMap(data.mean, data.widened(spectrum.of_columns(table[:-1])), table[-1])
