"""New classes made from the parts of two characters."""

from dataclasses import replace

import numpy as np

from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.samplers import distinct

_EXAMPLES = 20


def with_composites(data: Dataset, count: int, seed: int) -> Dataset:
    """Add `count` classes for each class: it, with what lies beyond a line taken from another.

    A composite joins its parent's alphabet, where it is a negative that differs only in one part.
    """
    rng = np.random.default_rng([seed, 3])
    data, classes = data.in_memory(), len(data.class_names)
    parents = np.tile(np.arange(classes), count)
    donors = (parents + rng.integers(1, classes, len(parents))) % classes
    examples = min(_EXAMPLES, data.counts.min())
    side = data.images[:1].shape[1]
    ys, xs = np.mgrid[:side, :side] / (side - 1) - 0.5
    made = []
    for pair in np.stack([parents, donors], 1):
        angle, offset = rng.uniform(0, 2 * np.pi), rng.uniform(0, 0.1)
        beyond = np.clip((ys * np.sin(angle) + xs * np.cos(angle) - offset) * 10 + 0.5, 0, 1)
        own, other = data.images[
            data.row(pair[:, None], distinct(rng, data.counts[pair], examples))
        ]
        made.append(
            (own + (np.float32(other) - own) * np.float32(beyond[..., None])).astype(np.uint8)
        )
    return replace(
        data,
        images=np.concatenate([np.asarray(data.images), *made]),
        labels=np.concatenate([data.labels, classes + np.arange(len(made)).repeat(examples)]),
        class_names=data.class_names + tuple(f"composite {i}" for i in range(len(made))),
        alphabets=data.alphabets and data.alphabets * (count + 1),
        drawers=None,
    )
