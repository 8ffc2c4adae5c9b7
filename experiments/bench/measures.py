"""Our side of the benchmarks of episodes and retrieval."""

from typing import Any

import numpy as np

from experiments.bench import worker
from fewshot_jax import episodic, evaluate, metrics
from fewshot_jax.evaluation.trials import Episodes


def save_episodes(path: Any, x: np.ndarray, drawn: Episodes) -> None:
    np.savez(path, x=x, support=drawn.support, queries=drawn.queries, truth=drawn.truth)


def episodes(count: int, ways: int, shots: int, width: int, save_to: str) -> dict[str, Any]:
    """All of `evaluate`: drawing the episodes, scoring them, and the interval."""
    x, labels = worker.clusters(12_000, width, 600)
    sizes: Any = {"ways": ways, "shots": shots, "queries": 15, "episodes": count}

    def run() -> float:
        result = evaluate(x, labels, head=episodic.prototypes, **sizes)
        return (result.accuracy, result.episode_interval)[0]

    save_episodes(save_to, x, evaluate(x, labels, head=episodic.prototypes, **sizes).episodes)
    return worker.timed(run)


def retrieval(rows: int, width: int, each: int) -> dict[str, Any]:
    x, labels = worker.clusters(rows, width, each)
    found, seconds = worker.once(lambda: metrics.retrieval(x, labels, ks=[1]))
    return {"seconds": seconds, "value": found.map_at_r}


if __name__ == "__main__":
    worker.serve({"episodes": episodes, "retrieval": retrieval})
