"""A caller's arrays, or pytrees of them, with a row an example."""

from typing import Any

import chex
import jax
import numpy as np

from fewshot_jax._runtime.checks import explained
from fewshot_jax.data.dataset import LazyImages
from fewshot_jax.errors import FewshotError


def _is_nested_list(node: Any) -> bool:
    return isinstance(node, list) and not (node and hasattr(node[0], "shape") and node[0].shape)


def checked(name: str, tree: Any, count: int | None = None) -> Any:
    """NumPy leaves of one length, which is `count` if that is given. Lazy images stay lazy."""

    def array(leaf: Any) -> Any:
        try:
            return leaf if isinstance(leaf, LazyImages) else np.asarray(leaf)
        except ValueError as error:
            raise FewshotError(f"`{name}` cannot be made into arrays: {error}") from error

    tree = jax.tree.map(array, tree, is_leaf=_is_nested_list)
    if not (leaves := jax.tree.leaves(tree)):
        raise FewshotError(f"`{name}` holds no array.")
    arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
    need = "the same number of rows" if count is None else f"{count:,} rows"
    with explained(lambda: f"`{name}` has shapes {[x.shape for x in arrays]}, and needs {need}."):
        for leaf in arrays:
            chex.assert_shape(leaf, (None, ...))
            chex.assert_axis_dimension(leaf, 0, len(leaves[0]) if count is None else count)
    return tree


def numeric(name: str, tree: Any) -> Any:
    """As `checked`, for what a network takes."""
    tree = checked(name, tree)
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUSMm":
            raise FewshotError(f"`{name}` must hold numbers, not {leaf.dtype}.")
    return tree


def count(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])


def take(tree: Any, rows: np.ndarray | slice) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)
