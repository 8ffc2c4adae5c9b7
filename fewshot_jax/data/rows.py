"""A caller's arrays, or pytrees of them, with a row an example."""

from typing import Any

import chex
import jax
import numpy as np

from fewshot_jax._runtime.checks import explained
from fewshot_jax.data.dataset import LazyImages
from fewshot_jax.errors import FewshotError

_MOST_ARRAYS = 8  # No network takes more, and none is trained on fewer rows.


def checked(name: str, tree: Any, count: int | None = None, arrays: int = _MOST_ARRAYS) -> Any:
    """NumPy leaves of one length, which is `count` if that is given. Lazy images stay lazy.

    A list holds rows, unless it may be the network's several inputs, which are at most `arrays`.
    """

    def holds_rows(node: Any) -> bool:
        if not isinstance(node, list):
            return False
        of_arrays = bool(node) and bool(getattr(node[0], "shape", ()))
        return not of_arrays or arrays == 1 or len(node) > arrays

    def array(leaf: Any) -> Any:
        try:
            if isinstance(leaf, list) and leaf and isinstance(leaf[0], dict):
                return jax.tree.map(lambda *rows: np.asarray(rows), *leaf, is_leaf=holds_rows)
            return leaf if isinstance(leaf, LazyImages) else np.asarray(leaf)
        except ValueError as error:
            raise FewshotError(f"`{name}` cannot be made into arrays: {error}") from error

    tree = jax.tree.map(array, tree, is_leaf=holds_rows)
    if not (leaves := jax.tree.leaves(tree)):
        raise FewshotError(f"`{name}` holds no array.")
    loaded = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
    need = "the same number of rows" if count is None else f"{count:,} rows"
    with explained(lambda: f"`{name}` has shapes {[x.shape for x in loaded]}, and needs {need}."):
        for leaf in loaded:
            chex.assert_shape(leaf, (None, ...))
            chex.assert_axis_dimension(leaf, 0, len(leaves[0]) if count is None else count)
    return tree


def numeric(name: str, tree: Any, arrays: int = _MOST_ARRAYS) -> Any:
    """As `checked`, for what a network takes."""
    tree = checked(name, tree, arrays=arrays)
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUSMm":
            raise FewshotError(f"`{name}` must hold numbers, not {leaf.dtype}.")
    return tree


def count(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])


def take(tree: Any, rows: np.ndarray | slice) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)
