"""Getting batches to the devices: row numbers into resident images, or streamed pixels."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fewshot_jax.training import devices
from fewshot_jax.training.step import Task


def _pack(task: Task, span: range, length: int) -> np.ndarray:
    """(length, fields, rows). Rows and steps beyond the real ones have weight zero."""
    size = task.recipe.batch_size
    packed = np.zeros((length, 5, devices.padded_size(size)), np.int32)
    packed[: len(span), :, :size] = [task.sample(step) for step in span]
    return packed


def feed(task: Task, spans: Sequence[range], length: int) -> Iterator[tuple[Any, np.ndarray]]:
    """For each span of at most `length` steps, the training step's last two arguments."""
    images, local = task.data.images, jax.local_device_count()
    if isinstance(images, np.ndarray) and jax.process_count() == 1:
        resident, nothing = devices.replicate(images), np.zeros((local, length), np.uint8)
        for span in spans:
            yield (resident, _pack(task, span, length)), nothing
        return

    import grain

    def read(span: range) -> tuple[Any, np.ndarray]:
        packed = _pack(task, span, length)
        pixels = images[packed[:, 0, devices.host_rows(packed.shape[2])].ravel()]
        return (None, packed), pixels.reshape(length, local, -1, *pixels.shape[1:]).swapaxes(0, 1)

    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    yield from grain.MapDataset.source(spans).map(read).to_iter_dataset(options)
