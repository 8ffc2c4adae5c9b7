"""A fence against XLA's fusion, for the places where fusing is slower on a CPU.

XLA fuses a reshape into the element-wise work before it. If that work broadcasts (a bias, a
pooling window), each element then finds its operands by integer division, and the loop is not
vectorised.
"""

import jax
from jax import Array

from fewshot_jax._runtime import backend


def fence(x: Array) -> Array:
    """The identity, with `x` written to memory."""
    return jax.lax.optimization_barrier(x) if backend.is_cpu() and isinstance(x.size, int) else x


@jax.custom_vjp
def materialize(x: Array) -> Array:
    """The identity. `x`, and its gradient, are written to memory in the shape they have here."""
    return fence(x)


materialize.defvjp(lambda x: (fence(x), None), lambda _, g: (fence(g),))
