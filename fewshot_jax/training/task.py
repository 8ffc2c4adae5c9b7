"""What the loop trains: a method, its data, and the order of its batches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from fewshot_jax._runtime import backend
from fewshot_jax.data import rows
from fewshot_jax.data.samplers import Sampler
from fewshot_jax.models import modes
from fewshot_jax.training import step
from fewshot_jax.training.step import Method, State

_ACCELERATOR_STEPS_A_DISPATCH = 50
# Enough to hide a dispatch, which may map its temporaries afresh; few enough to answer Ctrl-C.
_CPU_STEPS_A_DISPATCH, _CPU_NUMBERS_A_DISPATCH = 10, 4_200_000
_MAX_NUMBERS_A_DISPATCH = 1 << 28


def _compile(method: Method) -> tuple[Any, Any]:
    return jax.jit(functools.partial(step.init_state, method)), step.build_step(method)


_compile_once = functools.lru_cache(4)(_compile)


class Task(NamedTuple):
    """`train`'s arguments of the same names, with nothing left to a default."""

    module: nn.Module
    loss: Any
    inputs: Any
    labels: Any
    steps: int
    batch_size: int
    optimizer: optax.GradientTransformation
    sampler: Sampler
    augment: Callable[..., Any] | None
    seed: int

    @property
    def method(self) -> Method:
        return Method(self.module, self.loss, self.optimizer, self.augment, self.batch_size)

    def compiled(self) -> tuple[State, Any]:
        """The first state, on the host, and the step."""
        # A caller's code may read variables that have changed since it was last compiled.
        ours = modes.is_ours(self.module) and modes.is_ours(self.loss)
        reusable = ours and self.augment is None and _is_hashable(self.method)
        init, take_steps = (_compile_once if reusable else _compile)(self.method)
        first = self.sampler(0).rows
        given = rows.take(self.inputs, first[:2]), rows.take(self.labels, first)
        return jax.device_get(init(*given, self.seed)), take_steps

    @property
    def steps_a_dispatch(self) -> int:
        one = jax.tree.leaves(rows.take(self.inputs, np.arange(1)))
        numbers = self.batch_size * sum(leaf.size for leaf in one)
        if backend.is_cpu():
            return int(np.clip(_CPU_NUMBERS_A_DISPATCH // numbers, 1, _CPU_STEPS_A_DISPATCH))
        return int(np.clip(_MAX_NUMBERS_A_DISPATCH // numbers, 1, _ACCELERATOR_STEPS_A_DISPATCH))


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
