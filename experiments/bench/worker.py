"""What every contender shares: its inputs, the clock, and how it answers."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fewshot_jax import recipes
from fewshot_jax.cli.process import Cluster, join, keep_freed_memory, split_for, split_the_cpu

# For users' own networks: a row's shape, and the batch size.
OWN_NETWORKS = {"CNN": ((32, 32, 3), 128), "MLP": ((784,), 128), "wide MLP": ((1024,), 512)}
CLASSES, TRIAL_IMAGES = 320, 6400  # About the size of eval10.
_SECONDS, _WARM_UP, _MIN_SAMPLES = 2.0, 3, 3


def recipe(name: str, **changes: Any) -> Any:
    named = {"paper": recipes.MCR["paper"], "MCR best": recipes.MCR["best"], **recipes.SIAMESE}
    return named[name].updated(**changes)


def pixels(count: int, side: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 1), np.uint8)


def labelled_rows(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).random((4096, *shape), np.float32), np.arange(4096) % 10


def loss_inputs(rows: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two feature matrices, and labels with four rows a class."""
    rng = np.random.default_rng(0)
    f, g = rng.normal(0, width**-0.5, (2, rows, width)).astype(np.float32)
    return f, g, rng.permutation(rows) // 4


def clusters(rows: int, width: int, each: int) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors in classes of `each`, which overlap enough for mistakes."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(rows) // each
    centres, noise = (rng.standard_normal((n, width), np.float32) for n in (labels.max() + 1, rows))
    x = centres[labels] + np.float32(width**0.25 * 0.6) * noise
    return x / np.linalg.norm(x, axis=1, keepdims=True), labels


def once(work: Callable[[], Any]) -> tuple[Any, list[float]]:
    """Its result and its seconds, with any compilation."""
    began = time.perf_counter()
    return work(), [time.perf_counter() - began]


def correlation_sum(training: Any, test: Any) -> float:
    """Of 50 canonical pairs on two views' `test` rows, with projections from their `training`."""
    views = []
    for fitted, new in zip(training, test, strict=True):
        mean, (variances, directions) = fitted.mean(0), np.linalg.eigh(np.cov(fitted.T))
        views.append([(each - mean) @ directions / np.sqrt(variances) for each in (fitted, new)])
    (a, new_a), (b, new_b) = views
    left, _, right = np.linalg.svd(a.T @ b)
    return float(np.trace(np.corrcoef(left.T[:50] @ new_a.T, right[:50] @ new_b.T)[:50, 50:]))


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
        if "cluster" in request:
            join(Cluster(**request.pop("cluster")))
        elif request["work"] in ("step", "loop"):
            split_for(recipe(**{k: v for k, v in request.items() if k not in ("work", "fences")}))
        else:
            split_the_cpu(128 if request["work"] in ("stream", "own", "halves") else None)
    print(json.dumps(works[request.pop("work")](**request)))
