"""Sorting a pile: many vectors, and photographs that have been sorted before."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments.bench import inputs, worker
from experiments.bench.contenders import Contender, Sample, fewshot, work


def vectors(rows: int, width: int, kinds: int) -> dict[str, Any]:
    """Suggest two rows a kind, label them, and answer for all."""
    from fewshot_jax import Pile

    x, labels = worker.clusters(rows, width, rows // kinds)

    def run() -> list[Any]:
        asked = (pile := Pile.from_embeddings(x)).suggest(2 * kinds)
        return pile.label(asked, labels[asked]).predict()

    answers, seconds = worker.once(run)
    return {"seconds": seconds, "value": np.mean([each.label for each in answers] == labels)}


def _sort(scratch: Path, again: bool, _: int) -> Sample:
    pile = inputs.photographs(scratch, 1000)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "examples").mkdir()
        for number in range(15):
            shutil.copy(pile / f"{number}.jpg", f"{folder}/examples")
        flags = "--examples", f"{folder}/examples", "--out", f"{folder}/sorted"
        model = "--model", "facebook/dinov2-small"
        sort = partial(fewshot, "sort", pile, *flags, *model, FEWSHOT_CACHE_DIR=f"{folder}/cache")
        first = sort()
        return sort() if again else first


def contests(scratch: Path) -> Iterator[tuple[str, Contender, dict[str, Contender]]]:
    """Each row's title, our side, and what it is set beside."""
    request = {"work": "vectors", "rows": 100_000, "width": 384, "kinds": 15}
    title = "`Pile`, 100,000 × 384: suggest and predict"
    yield title, lambda _: work(sys.executable, "piles", **request), {}
    first: Contender = partial(_sort, scratch, False)
    yield (
        "`sort`, 1,000 photographs again",
        partial(_sort, scratch, True),
        {"the first time": first},
    )


if __name__ == "__main__":
    worker.serve({"vectors": vectors})
