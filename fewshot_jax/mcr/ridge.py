"""How the features' covariance is regularised: by a given amount, or as the rows suggest."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from fewshot_jax.errors import FewshotError
from fewshot_jax.mcr.canonical import Spectrum, exact_spectrum, quick_spectrum
from fewshot_jax.mcr.rows import Paired, Rows

Shrinkage = float | Literal["auto", "ledoit-wolf"]

# In mean eigenvalues.
_RIDGES = 10.0 ** np.array([-8, -6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 2, 3, 5])
_ROWS_LEFT_OUT, _FOLDS_OF_GROUPS = 2000, 10
_MANY_TARGETS = 100  # With more, each row left out costs more, and fewer are.
STANDARD_ERRORS = 2.0  # Held-out rows overrule a default only by this margin.
_ALIKE = 0.2  # Columns whose spreads differ by a smaller share are as good as standardised.
WIDE = 16  # columns


class Choice(NamedTuple):
    """The covariance of `spectrum` becomes (1 − shrinkage) · Σ + shrinkage · I."""

    spectrum: Spectrum
    shrinkage: float
    # The share of the targets' variance that is explained on rows left out, where any were.
    explained: float | None = None

    @classmethod
    def ridge(cls, spectrum: Spectrum, relative: float, explained: float | None = None) -> Choice:
        """Σ + ridge · I up to a factor, for a ridge of so many mean eigenvalues."""
        ridge = relative * spectrum.variances.mean()
        return cls(spectrum, ridge / (1 + ridge), explained)

    @property
    def weights(self) -> np.ndarray:
        """The factor on each of the spectrum's directions that whitens that covariance."""
        return ((1 - self.shrinkage) * self.spectrum.variances + self.shrinkage) ** -0.5


def _ledoit_wolf(rows: Rows, variances: np.ndarray) -> float:
    """Ledoit and Wolf's shrinkage from the spectrum: scikit-learn's would cost k² a row."""
    distance = np.sum(variances**2) - variances.sum() ** 2 / max(len(rows.spread), 1)
    lengths = rows.centred**2 @ rows.spread**-2
    noise = (rows.shares @ lengths**2 - np.sum(variances**2)) / rows.count
    return float(np.clip(noise / distance, 0, 1)) if distance > 0 else 0.0


def _residuals_by_fold(rows: Paired, spectrum: Spectrum, ridge: float) -> np.ndarray:
    """Each row's residual under a fit to the other folds, whose moments come by subtraction."""
    scores = np.c_[spectrum.scores, np.ones(len(rows.shares))]
    residuals = rows.targets(np.arange(len(scores)))
    moments = np.diag(np.r_[spectrum.variances + ridge, 1])
    weighted = scores.T * rows.shares
    cross = weighted @ residuals
    folds = rows.groups.folds(_FOLDS_OF_GROUPS, np.random.RandomState(0))
    for fold in np.unique(folds):
        held = folds == fold
        own = weighted[:, held]
        slopes = np.linalg.solve(moments - own @ scores[held], cross - own @ residuals[held])
        residuals[held] -= scores[held] @ slopes
    return residuals


def left_out_residuals(
    rows: Paired, spectrum: Spectrum, ridges: Any, picked: np.ndarray
) -> Iterator[np.ndarray]:
    """For each ridge, these rows' targets less what a fit without their groups would predict."""
    if rows.groups.given:
        yield from (_residuals_by_fold(rows, spectrum, ridge)[picked] for ridge in ridges)
        return
    scores, cross = spectrum.scores[picked], spectrum.along(rows.cross)
    # The formula for leaving one row out also serves a row with its copies, as one heavier row.
    share = (rows.shares / rows.groups.observations)[picked]
    inverses, targets = 1 / np.add.outer(ridges, spectrum.variances), rows.targets(picked)
    remaining = np.maximum(1 - share * (1 + inverses @ (scores**2).T), 1e-12)
    for inverse, divisor in zip(inverses, remaining, strict=True):
        residuals = scores @ (cross * -inverse).T
        residuals += targets
        residuals /= divisor[:, None]
        yield residuals


def _left_out_errors(
    rows: Paired, spectrum: Spectrum, ridges: Any, picked: np.ndarray
) -> np.ndarray:
    """The squared lengths of those residuals, as (ridges, picked)."""
    return np.array([np.vecdot(r, r) for r in left_out_residuals(rows, spectrum, ridges, picked)])


def in_one_unit(rows: Rows) -> bool:
    """Whether the columns are of a size, as pixels and embeddings are and most tables are not."""
    sizes = np.abs(rows.mean[rows.varying]) + np.ptp(rows.centred, axis=0)
    if len(sizes) < WIDE:
        return sizes.max() < 8 * sizes.min()
    # Among many columns, some faint ones are normal.
    low, middle, top = np.quantile(sizes, [0.25, 0.5, 1])
    return top < 16 * middle and top < 32 * low


def likely_scales(rows: Rows) -> list[np.ndarray]:
    """What to divide the columns by: one scale for all, or each one's own. The likelier is first.

    Standardising blows up nearly constant pixels; not doing so lets one unit drown the others.
    Few rows cannot show which is worse, so the columns' sizes decide until the rows overrule.
    """
    scales = [np.full_like(rows.spread, np.sqrt(np.mean(rows.spread**2))), rows.spread]
    worth_trying = 2 if np.log(rows.spread).std() > _ALIKE else 1
    return (scales if in_one_unit(rows) else scales[::-1])[:worth_trying]


def _by_leaving_out(rows: Paired) -> Choice:
    scales, usable = likely_scales(rows), rows.predictable
    spectra = [quick_spectrum(rows.centred, rows.shares, each) for each in scales]
    if not len(usable):
        return Choice.ridge(spectra[0], rows.largest_ridge)

    count = _ROWS_LEFT_OUT // min(-(-rows.dimensions // _MANY_TARGETS), 4)
    picked = np.random.default_rng(0).permutation(usable)[:count]
    shares = rows.shares[picked] / rows.shares[picked].sum()
    errors = [_left_out_errors(rows, s, _RIDGES * s.variances.mean(), picked) for s in spectra]
    # Without a ridge the scales make no difference, so the smallest ridges are not compared.
    large_enough = min(0.25 * len(spectra[0].variances) / rows.count, 1) <= _RIDGES
    likely, other = (min(errors[n][large_enough], key=shares.dot) for n in (0, -1))
    gain, observations = likely - other, rows.groups.observations
    variance = np.sum((shares * (gain - gain @ shares)) ** 2 / observations[picked])
    # The second term keeps a handful of rows from agreeing by chance.
    doubt = np.sqrt(variance) + likely @ shares / observations[usable].sum()
    chosen = int(gain @ shares > STANDARD_ERRORS * doubt)

    spectrum, relative = spectra[chosen], _RIDGES[np.argmin(errors[chosen] @ shares)]
    # With no directions, only the mean is predicted.
    none = Spectrum(np.empty(0), rows.centred[:, :0], [np.empty((len(rows.spread), 0))])
    [error], [baseline] = (
        _left_out_errors(rows, each, [relative * spectrum.variances.mean()], usable)
        @ rows.shares[usable]
        for each in (spectrum, none)
    )
    return Choice.ridge(spectrum, min(relative, rows.largest_ridge), max(1 - error / baseline, 0.0))


def require_shrinkage(shrinkage: Any, *names: str) -> None:
    is_share = isinstance(shrinkage, Real) and 0 <= float(shrinkage) <= 1
    if not is_share and shrinkage not in names:
        allowed = ", ".join(map(repr, names))
        raise FewshotError(f"`shrinkage` must be {allowed} or from 0 to 1, but is {shrinkage!r}")


def choose(rows: Rows, shrinkage: Shrinkage) -> Choice:
    """The spectrum and its shrinkage. "auto" needs rows with targets, and else shrinks nothing."""
    require_shrinkage(shrinkage, "auto", "ledoit-wolf")
    if shrinkage == "auto" and isinstance(rows, Paired) and rows.varying.any() and rows.dimensions:
        return _by_leaving_out(rows)
    rounding = rows.precision * np.hypot(rows.spread, rows.mean[rows.varying])
    spectrum = exact_spectrum(rows.centred, rows.shares, rows.spread, rounding)
    if shrinkage == "auto":
        return Choice(spectrum, 0.0, 0.0)
    amount = (
        _ledoit_wolf(rows, spectrum.variances) if shrinkage == "ledoit-wolf" else float(shrinkage)
    )
    return Choice(spectrum, amount)
