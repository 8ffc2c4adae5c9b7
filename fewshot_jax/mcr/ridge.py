"""How the features' covariance is regularised: by a given amount, or as the rows suggest."""

from typing import Literal, NamedTuple

import numpy as np

from fewshot_jax.mcr.canonical import Spectrum, exact_spectrum, quick_spectra
from fewshot_jax.mcr.readout import penalty
from fewshot_jax.mcr.rows import Rows

Shrinkage = float | Literal["auto", "ledoit-wolf"]

# In mean eigenvalues. With few rows, leaving one out tilts the prior against its class, which makes
# huge ridges look best. They tell noise from signal, but predict badly, so that use is capped.
_RIDGES = 10.0 ** np.array([-8, -6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 2, 3, 5])
_LARGEST_TO_PREDICT = 0.3
_ROWS_LEFT_OUT = 2000
_STANDARD_ERRORS = 2.0
_WIDE = 16


class Choice(NamedTuple):
    """The covariance of `spectrum` becomes (1 − shrinkage) · Σ + shrinkage · I."""

    spectrum: Spectrum
    shrinkage: float
    # The share of the label's variance that is explained on rows left out, where any were.
    explained: float | None = None


def _ledoit_wolf(rows: Rows, variances: np.ndarray) -> float:
    """Ledoit and Wolf's shrinkage from the spectrum: scikit-learn's would cost k² a row."""
    distance = np.sum(variances**2) - variances.sum() ** 2 / max(len(rows.spread), 1)
    lengths = rows.centred**2 @ rows.spread**-2
    noise = (rows.shares @ lengths**2 - np.sum(variances**2)) / rows.count
    return float(np.clip(noise / distance, 0, 1)) if distance > 0 else 0.0


def _left_out_errors(
    rows: Rows, spectrum: Spectrum, ridges: np.ndarray, picked: np.ndarray
) -> np.ndarray:
    """(ridges, picked): the squared error in a row's whitened label, had it not been fitted."""
    scores, cross = rows.centred[picked] @ spectrum.directions, rows.cross @ spectrum.directions
    classes, root = rows.classes[picked], np.sqrt(rows.prior)
    share, squares = (rows.shares / rows.copies)[picked], scores**2
    errors = []
    for ridge in ridges:
        inverse = 1 / (spectrum.variances + ridge)
        residuals = scores @ (cross * inverse).T + root
        residuals[np.arange(len(picked)), classes] -= 1 / root[classes]
        remaining = np.maximum(1 - share * (1 + squares @ inverse), 1e-12)
        errors.append(np.sum(residuals**2, 1) / remaining**2)
    return np.array(errors)


def _in_one_unit(rows: Rows) -> bool:
    """Whether the columns are of a size, as pixels and embeddings are and most tables are not."""
    sizes = np.abs(rows.mean[rows.varying]) + np.ptp(rows.centred, axis=0)
    if len(sizes) < _WIDE:
        return sizes.max() < 8 * sizes.min()
    # Among many columns, some faint ones are normal.
    low, middle, top = np.quantile(sizes, [0.25, 0.5, 1])
    return top < 16 * middle and top < 32 * low


def _by_leaving_out(rows: Rows) -> Choice:
    # Standardising blows up nearly constant pixels; not doing so lets one unit drown the others.
    # Few rows cannot show which is worse, so the columns' sizes decide until the rows overrule.
    scales = [np.full_like(rows.spread, np.sqrt(np.mean(rows.spread**2))), rows.spread]
    scales = scales if _in_one_unit(rows) else scales[::-1]
    # A row that is alone in its class can never be predicted from the others.
    usable = np.flatnonzero(np.bincount(rows.classes, rows.copies)[rows.classes] > 1)
    if not len(usable):
        [spectrum] = quick_spectra(rows.centred, rows.shares, scales[0])
        ridge = _LARGEST_TO_PREDICT * spectrum.variances.mean()
        return Choice(spectrum, ridge / (1 + ridge))

    spectra = quick_spectra(rows.centred, rows.shares, *scales)
    picked = np.random.default_rng(0).permutation(usable)[:_ROWS_LEFT_OUT]
    shares = rows.shares[picked] / rows.shares[picked].sum()
    errors = [_left_out_errors(rows, s, _RIDGES * s.variances.mean(), picked) for s in spectra]
    # Without a ridge the scales make no difference, so they are compared at the readout's or above.
    fair = [
        min(
            each[_RIDGES * s.variances.mean() >= min(penalty(rows, s), s.variances.mean())],
            key=shares.dot,
        )
        for s, each in zip(spectra, errors, strict=True)
    ]
    gain = fair[0] - fair[1]
    variance = np.sum((shares * (gain - gain @ shares)) ** 2 / rows.copies[picked])
    # The second term keeps a handful of rows from agreeing by chance.
    doubt = np.sqrt(variance) + fair[0] @ shares / rows.copies[usable].sum()
    chosen = int(gain @ shares > _STANDARD_ERRORS * doubt)

    spectrum, relative = spectra[chosen], _RIDGES[np.argmin(errors[chosen] @ shares)]
    ridges = np.array([relative * spectrum.variances.mean(), np.inf])
    error, blind = _left_out_errors(rows, spectrum, ridges, usable) @ rows.shares[usable]
    ridge = min(relative, _LARGEST_TO_PREDICT) * spectrum.variances.mean()
    return Choice(spectrum, ridge / (1 + ridge), max(1 - error / blind, 0.0))


def choose(rows: Rows, shrinkage: Shrinkage) -> Choice:
    named = isinstance(shrinkage, str)
    if shrinkage not in ("auto", "ledoit-wolf") and (named or not 0 <= float(shrinkage) <= 1):
        raise ValueError(
            f"`shrinkage` must be 'auto', 'ledoit-wolf' or between 0 and 1, but is {shrinkage!r}"
        )
    if shrinkage == "auto" and rows.varying.any() and len(rows.prior) > 1:
        return _by_leaving_out(rows)
    rounding = rows.precision * np.hypot(rows.spread, rows.mean[rows.varying])
    spectrum = exact_spectrum(rows.centred, rows.shares, rows.spread, rounding)
    if shrinkage == "auto":
        return Choice(spectrum, 0.0, 0.0)
    amount = _ledoit_wolf(rows, spectrum.variances) if named else float(shrinkage)
    return Choice(spectrum, amount)
