"""Which rows must be held out together: the caller's groups, or else the copies of a row.

Equal rows of measurements are copies, and one of them would give the other away. Equal rows of
discrete data, such as one-hot codes, are independent draws, and their number is the evidence.
"""

from typing import Any, NamedTuple

import numpy as np

from fewshot_jax.errors import FewshotError

FOLDS = 5
MIN_GROUPS = 2 * FOLDS  # Data with fewer different rows than this is taken to be discrete.
# Of the repeats that are seen, chance must explain this share. For one-hot rows it explains 1/e.
_EXPLAINED_BY_CHANCE = 0.1


class Groups(NamedTuple):
    """Rows that share a number are held out together."""

    numbers: np.ndarray  # (n,)
    observations: np.ndarray  # (n,) how many each row counts for; a group's rows share one
    given: bool  # by the caller, so that the rows of a group may differ

    def take(self, rows: np.ndarray) -> Groups:
        """The groups of these rows, which must not divide a group."""
        return Groups(self.numbers[rows], self.observations[rows], self.given)

    def folds(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        """For each row, the number of its fold. With few groups there are fewer than `count`."""
        names, numbers = np.unique(self.numbers, return_inverse=True)
        return rng.permutation(len(names))[numbers] % count


def first_equal(side: np.ndarray) -> np.ndarray:
    """For each row, the first row that equals it."""
    first: dict[int, int] = {}
    # Hashing needs no copy of the whole array, as sorting would. Adding 0 turns −0.0 into 0.0.
    digests = (hash((row + 0).tobytes()) for row in side)
    return np.array([first.setdefault(digest, row) for row, digest in enumerate(digests)])


def _repeats_by_chance(side: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Whether independent columns would give each row about as often as it `repeats`."""
    expected = np.full(len(side), repeats.sum())
    for column in side.T:
        values = np.unique(column, return_inverse=True)[1]
        expected *= np.bincount(values, repeats)[values] / repeats.sum()
        if not (expected >= _EXPLAINED_BY_CHANCE * repeats).any():
            break
    return expected >= _EXPLAINED_BY_CHANCE * repeats


def copies(x: np.ndarray, y: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """For each row of the two sides, the first of its copies, or −1 if it is not a copy."""
    counts = np.ones(len(x)) if counts is None else counts
    sides = [x, y.reshape(len(y), -1)]
    numbers = [first_equal(x)]
    if np.bincount(numbers[0], counts).max() == 1:
        return np.full(len(x), -1)
    numbers.append(first_equal(sides[1]))
    _, first, pairs = np.unique(
        numbers[0] * len(x) + numbers[1], return_index=True, return_inverse=True
    )
    repeats = np.bincount(pairs, counts)
    if len(first) < MIN_GROUPS or repeats.max() == 1:
        return np.full(len(x), -1)
    sides = [side[first] for side in sides]
    if all(side.shape[1] == 1 and (side % 1).any() for side in sides):
        # A single column always explains its own repeats, so two such are judged as one side.
        sides = [np.hstack(sides)] * 2
    discrete = np.ones(len(first), bool)
    for side, values in zip(sides, numbers, strict=True):
        # A value that also occurs with another partner has shown that it recurs by chance.
        has_other_partners = np.bincount(values[first])[values[first]] > 1
        if not has_other_partners.all():
            discrete &= has_other_partners | _repeats_by_chance(side, repeats)
    return np.where((repeats > 1) & ~discrete, first, -1)[pairs]


def checked_groups(groups: Any, count: int) -> np.ndarray:
    """The caller's names for the groups, as numbers."""
    if np.shape(groups) != (count,):
        raise FewshotError(f"`groups` has shape {np.shape(groups)}, but there are {count} rows")
    names = np.asarray(groups)
    # NaN and pandas' NA do not equal themselves.
    if any(name is None or (name == name) is not True for name in names.tolist()):
        raise FewshotError("`groups` has missing values")
    return np.unique(names, return_inverse=True)[1]


def find_groups(
    x: np.ndarray, y: np.ndarray, groups: Any = None, weights: np.ndarray | None = None
) -> Groups:
    """The caller's `groups`, or else the copies. Whole `weights` count as repeated rows."""
    counts = np.ones(len(x)) if weights is None or (weights % 1).any() else weights
    if groups is None:
        first = copies(x, y, counts)
        together = first >= 0
        numbers = np.where(together, first, np.arange(len(x)))
    else:
        together, numbers = np.ones(len(x), bool), checked_groups(groups, len(x))
        if not numbers.any():
            raise FewshotError("`groups` names only one group, so none can be held out")
    share_of_group = counts / np.bincount(numbers, counts)[numbers]
    return Groups(numbers, np.where(together, share_of_group, counts), groups is not None)
