"""The kernel of `episodic.graph` and of a pile. NumPy runs it, and JAX traces it."""

from typing import Any

from fewshot_jax._runtime.arrays import namespace

NEIGHBOURS, REACH, RIDGE, DIRECT = 7, 0.9, 0.1, 0.3


def kernel(cosines: Any, nearest: Any, reach: float = REACH, direct: float = DIRECT) -> Any:
    """(I − `reach` · G)⁻¹ with a unit diagonal, plus `direct` times the (n, n) cosines.

    G is the normalised graph that joins each row to the columns that are marked as `nearest`.
    """
    xp = namespace(cosines)
    weights = xp.where(nearest, xp.maximum(cosines, 0), 0) ** 3
    weights = weights + weights.T
    inverse_roots = (weights.sum(1) + 1e-12) ** -0.5
    identity = xp.eye(len(cosines), dtype=cosines.dtype)
    spread = xp.linalg.inv(identity - reach * weights * xp.outer(inverse_roots, inverse_roots))
    inverse_roots = xp.diag(spread) ** -0.5
    return spread * xp.outer(inverse_roots, inverse_roots) + direct * cosines
