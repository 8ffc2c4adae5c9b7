"""What the loop trains: a network and its loss, their data, and how batches reach the devices."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from fewshot_jax._runtime import backend
from fewshot_jax.data import rows
from fewshot_jax.data.samplers import Batch, Sampler
from fewshot_jax.errors import FewshotError
from fewshot_jax.models import modes
from fewshot_jax.training import devices, step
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


def require_independent_rows(task: Task, variables: Any) -> None:
    """Refuse a module whose embedding of a row changes with its place or the other rows."""
    if modes.is_ours(task.module):
        return

    @jax.jit
    def embed(variables: Any, inputs: Any) -> Any:
        inputs = step.augmented(task.method, inputs, step.placeholder_rows(4))
        return modes.infer(task.module, variables, inputs)

    def nonzero(x: np.ndarray) -> np.ndarray:  # A layer that starts at zero hides its inputs.
        return x if x.any() else np.random.default_rng(0).normal(0, 0.1, x.shape).astype(x.dtype)

    variables = variables | {"params": jax.tree.map(nonzero, variables["params"])}
    spaced = np.linspace(0, rows.count(task.inputs) - 1, 7).astype(int)
    # Two batches that share a row: the last of one is the first of the other.
    found = [embed(variables, rows.take(task.inputs, part)) for part in (spaced[:4], spaced[3:])]
    for first, second in zip(*map(jax.tree.leaves, found), strict=True):
        both = np.concatenate([first, second]).astype(complex)
        rounding = 0.02 * abs(both - both.mean(0)).max() + 1e-5 * abs(both).max()
        if abs(both[3] - both[4]).max() > rounding:
            raise FewshotError(
                f"In inference, what {type(task.module).__name__} makes of a row depends on the "
                "other rows of its batch, or on noise, so its embeddings would be unreliable. Give "
                "its call a `train` parameter, and use batch statistics and noise only in training."
            )


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


_ACCELERATOR_READS_AHEAD = 2
_RESIDENT_SHARE = 0.25  # of a device's memory


def _packed_batches(task: Task, span: range, length: int) -> tuple[np.ndarray, Any]:
    """Batches as (steps, fields, rows), and their labels. Padding has weight zero.

    Only a CPU gets padding steps, which it skips; they save it a second compilation.
    """
    length = length if backend.is_cpu() else len(span)
    packed = np.zeros((length, len(Batch._fields), devices.padded_size(task.batch_size)), np.int32)
    for place, number in enumerate(span):
        batch = task.sampler(number)._replace(step=np.full(task.batch_size, number))
        packed[place, :, : task.batch_size] = batch
    return packed, rows.take(task.labels, packed[:, 0])


def feed(task: Task, spans: Sequence[range], length: int) -> Iterator[tuple[Any, Any]]:
    """For each span of at most `length` steps, the training step's last two arguments."""
    leaves, local = jax.tree.leaves(task.inputs), jax.local_device_count()
    in_memory = all(isinstance(leaf, np.ndarray) for leaf in leaves)
    # On a CPU, a copy for each device would only multiply the memory.
    if (
        in_memory
        and not backend.is_cpu()
        and jax.process_count() == 1
        and (sum(leaf.nbytes for leaf in leaves) < _RESIDENT_SHARE * backend.memory_each())
    ):
        resident = devices.replicate(task.inputs)
        for span in spans:
            yield (
                (resident, *_packed_batches(task, span, length)),
                np.zeros((local, len(span)), np.uint8),
            )
        return

    def read(span: range) -> tuple[Any, Any]:
        packed, labels = _packed_batches(task, span, length)
        own = packed[: len(span), 0, devices.host_rows(packed.shape[2])].ravel()

        def by_device(leaf: Any) -> np.ndarray:
            x = leaf[own]
            x = x.reshape(len(span), local, -1, *x.shape[1:]).swapaxes(0, 1)
            missing = len(packed) - len(span)
            return np.pad(x, [(0, 0), (0, missing)] + [(0, 0)] * (x.ndim - 2)) if missing else x

        return (None, packed, labels), jax.tree.map(by_device, task.inputs)

    # On a CPU, reading threads would only take the step's cores from it at worse moments.
    if in_memory or backend.is_cpu():
        yield from map(read, spans)
        return

    import grain

    ahead = _ACCELERATOR_READS_AHEAD
    options = grain.ReadOptions(num_threads=ahead, prefetch_buffer_size=ahead)
    yield from grain.MapDataset.source(spans).map(read).to_iter_dataset(options)
