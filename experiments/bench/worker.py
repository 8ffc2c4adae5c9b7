"""What every contender shares: its inputs, the clock, and how it answers."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fewshot_jax import recipes
from fewshot_jax.cli.process import keep_freed_memory

CLASSES, TRIAL_IMAGES = 320, 6400  # About the size of eval10.
_SECONDS, _WARM_UP, _MIN_SAMPLES = 2.0, 3, 3


def recipe(name: str, **changes: Any) -> Any:
    named = {"paper": recipes.MCR["paper"], "MCR best": recipes.MCR["best"], **recipes.SIAMESE}
    return named[name].updated(**changes)


def pixels(count: int, side: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 1), np.uint8)


def loss_inputs(rows: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two feature matrices, and labels with four rows a class."""
    rng = np.random.default_rng(0)
    f, g = rng.normal(0, width**-0.5, (2, rows, width)).astype(np.float32)
    return f, g, rng.permutation(rows) // 4


def timed(work: Callable[[], Any], units: float = 1) -> dict[str, Any]:
    """Seconds a unit, over repeated calls after a warm-up. `work` must wait for its own result."""
    value, began = work(), time.perf_counter()
    for _ in range(_WARM_UP):
        if time.perf_counter() - began < _SECONDS / 2:
            work()
    samples: list[float] = []
    while len(samples) < _MIN_SAMPLES or sum(samples) < _SECONDS:
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return {
        "seconds": [s / units for s in samples],
        "value": value if type(value) is float else None,
    }


def serve(works: Mapping[str, Callable[..., dict[str, Any]]]) -> None:
    """Do the work that the command line names, and print its result as the last line."""
    request = json.loads(sys.argv[1])
    if not request.pop("notebook", False):
        keep_freed_memory()
    print(json.dumps(works[request.pop("work")](**request)))
