"""Getting batches to the devices: row numbers into resident inputs, or the inputs themselves."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fewshot_jax._runtime import backend
from fewshot_jax.data import rows
from fewshot_jax.training import devices
from fewshot_jax.training.task import Task

_ACCELERATOR_READS_AHEAD = 2
_RESIDENT_SHARE = 0.25  # of a device's memory


def _describe(task: Task, span: range, length: int) -> tuple[np.ndarray, Any]:
    """Batches as (steps, fields, rows), and their labels. Padding has weight zero.

    Only a CPU gets padding steps, which it skips; they save it a second compilation.
    """
    length = length if backend.is_cpu() else len(span)
    packed = np.zeros((length, 5, devices.padded_size(task.batch_size)), np.int32)
    packed[: len(span), :, : task.batch_size] = [task.sampler(step) for step in span]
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
            yield (resident, *_describe(task, span, length)), np.zeros((local, len(span)), np.uint8)
        return

    def read(span: range) -> tuple[Any, Any]:
        packed, labels = _describe(task, span, length)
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
