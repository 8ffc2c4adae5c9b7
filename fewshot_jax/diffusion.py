"""How `episodic.graph` and a pile spread labels. NumPy runs this, and JAX traces it."""

from typing import Any

from fewshot_jax._runtime.arrays import namespace

NEIGHBOURS, REACH, RIDGE, DIRECT = 7, 0.9, 0.1, 0.3
_ROUNDS, _TEMPERATURE = 3, 0.1  # of fitting the classes' means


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


def softmax(logits: Any) -> Any:
    odds = namespace(logits).exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def to_means(cosines: Any, members: Any) -> Any:
    """Each row's cosine to the mean of each class's soft `members`, without its own part in it."""
    to_sums = cosines @ members
    return (to_sums - members) / (members * to_sums).sum(0).clip(1e-12) ** 0.5


def with_class_means(
    spread: Any, cosines: Any, one_hot: Any, weight: float = 1, eligible: Any = True
) -> tuple[Any, Any]:
    """The labels that have `spread` to each row, plus `weight` times its cosines to class means.

    The first rows are the examples. The others join the `eligible` classes that they score best in,
    as in soft k-means. It returns those memberships too.
    """
    xp, scores = namespace(spread), spread
    for _ in range(_ROUNDS):
        members = softmax(scores / _TEMPERATURE) * eligible
        members = xp.concatenate([one_hot, members[len(one_hot) :]])
        scores = spread + weight * to_means(cosines, members)
    return scores, members
