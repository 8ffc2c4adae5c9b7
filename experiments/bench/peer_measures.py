"""easyfsl's heads on episodes that we drew, and pytorch-metric-learning's retrieval with faiss."""

import sys
from typing import Any
from unittest.mock import Mock

import numpy as np
import torch

from experiments.bench import worker


def episodes(path: str, method: str = "PrototypicalNetworks") -> dict[str, Any]:
    """The episodes are drawn already, which leaves out the time of easyfsl's own sampler."""
    # easyfsl's backbones import torchvision, which its heads do not need.
    for name in ("", ".feat_resnet12", ".predesigned_modules"):
        sys.modules[f"easyfsl.modules{name}"] = Mock()
    from easyfsl import methods

    x, *drawn = (torch.tensor(np.load(path)[key]) for key in ("x", "support", "queries", "truth"))
    head, (ways, shots) = getattr(methods, method)(), drawn[0].shape[1:]
    labels = torch.arange(ways).repeat_interleave(shots)

    def run() -> float:
        right = 0
        for support, queries, truth in zip(*drawn, strict=True):
            head.process_support_set(x[support.ravel()], labels)
            right += (head(x[queries]).argmax(1) == truth).sum().item()
        return right / drawn[2].numel()

    with torch.no_grad():
        accuracy, seconds = worker.once(run)
    return {"seconds": seconds, "value": accuracy}


def accuracies(paths: list[str], methods: list[str]) -> dict[str, Any]:
    """Each method at its defaults, on each file of episodes."""
    return {"value": {name: [episodes(path, name)["value"] for path in paths] for name in methods}}


def retrieval(rows: int, width: int, each: int) -> dict[str, Any]:
    from pytorch_metric_learning.evaluation import AccuracyCalculator, FaissKNN

    x, labels = map(torch.tensor, worker.clusters(rows, width, each))
    measures = "precision_at_1", "r_precision", "mean_average_precision_at_r"
    calculator = AccuracyCalculator(measures, k="max_bin_count", device="cpu", knn_func=FaissKNN())
    found, seconds = worker.once(lambda: calculator.get_accuracy(x, labels))
    return {"seconds": seconds, "value": found[measures[-1]]}


if __name__ == "__main__":
    worker.serve({"episodes": episodes, "accuracies": accuracies, "retrieval": retrieval})
