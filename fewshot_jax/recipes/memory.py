"""The least memory that a training step needs, from its settings alone, and the refusal beyond it.

Only arrays that must exist are counted, so that nothing is refused which could have run.
"""

import math
from typing import Any

from fewshot_jax.errors import FewshotError

# Before any data is read or any device is known, only what no machine could hold is refused.
_ANY_MACHINE = 1 << 40
_ALL_PAIRS = ("supcon", "triplet-hard", "triplet-semihard", "all-pairs", "all-pairs-contrastive")
_MATRICES_OF_PAIRS = dict.fromkeys(_ALL_PAIRS, 3) | {"multi-similarity": 3, "prototypical": 1}


def _numbers(recipe: Any, devices: int, table_rows: int) -> dict[str, float]:
    """How many float32 numbers one device holds, by the flags that decide each part."""
    settings = recipe.flat()
    side, width = settings["size"], settings["channels"]
    batch, features, loss = settings["batch_size"], settings["features"], settings.get("loss", "")
    kernels, activations = 0, side**2 * width
    for channels, kernel, stride, pool in recipe.architecture.convolutions:
        trimmed = kernel - 1 if settings["padding"] == "valid" else 0
        side = max(math.ceil((side - trimmed) / stride), 0)
        kernels += kernel**2 * width * channels
        activations += side**2 * channels
        side, width = side // 2 if pool else side, channels
    inputs, hidden = side**2 * width, settings["hidden"]
    dense = (inputs + features) * hidden if hidden else inputs * features
    dense_flags = "--hidden, --features or --size" if hidden else "--features or --size"
    logits = 0 if "hscore" in loss else table_rows
    # Whitening finds the eigenvectors of a float64 covariance.
    whitening = 6 * features**2 if settings.get("whiten") else 0
    # Weights come with a gradient and the optimiser's state, and activations with a gradient.
    return {
        "--layers": 4 * kernels,
        dense_flags: 4 * dense,
        "--batch-size, --size or --layers": 2 * batch / devices * (activations + hidden),
        "--batch-size or --features": 2 * batch * (features + logits),
        "--batch-size": batch**2 * _MATRICES_OF_PAIRS.get(loss, 0),
        "--features": 4 * table_rows * features + whitening,
    }


def of_weights_and_batch(recipe: Any) -> tuple[float, float]:
    """The bytes that every device needs, and those that the devices divide among them."""
    on_one, on_very_many = (4 * sum(_numbers(recipe, n, 0).values()) for n in (1, 2**40))
    return on_very_many, on_one - on_very_many


def require(recipe: Any, room: int = _ANY_MACHINE, devices: int = 1, table_rows: int = 0) -> None:
    """Refuse a recipe that needs more than `room` bytes on each device."""
    parts = _numbers(recipe, devices, table_rows)
    if (needed := 4 * sum(parts.values())) > room:
        limit = "the limit is" if room == _ANY_MACHINE else f"each of {devices} here has"
        raise FewshotError(
            f"Training would need at least {needed / 2**30:,.1f} GiB of memory on a device, and "
            f"{limit} {room / 2**30:,.1f} GiB. Lower {max(parts, key=parts.__getitem__)}."
        )
