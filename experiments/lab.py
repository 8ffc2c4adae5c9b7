"""Running a recipe once, keeping its result, and summarising results over seeds."""

import fnmatch
import json
import os
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from fewshot_jax import storage
from fewshot_jax.data.sources import open_source
from fewshot_jax.evaluation.trials import mean_and_interval
from fewshot_jax.jobs.classify import train_mcr
from fewshot_jax.jobs.siamese import train_siamese
from fewshot_jax.reporting.plots import Line
from fewshot_jax.reporting.tables import Table
from fewshot_jax.settings import MCRRecipe, Recipe, RunOptions

Item = TypeVar("Item")
Record = dict[str, Any]
Outputs = dict[str, Table | bytes]  # by name: tables for the docs' markers, and PNG figures
RESULTS = Path(__file__).with_name("results")
NOT_MEASURED = "not measured"


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return platform.processor()
    name = re.findall(r"model name\s*: (.*)", info.read_text()) or [platform.machine()]
    cores = len(os.sched_getaffinity(0))
    return f"{name[0]}, {cores} core{'s' * (cores > 1)}"


def _toy(recipe: Any) -> Any:
    recipe = recipe.but(steps=4, layers=("4x5s2p",), hidden=0, layerwise=())
    if isinstance(recipe, MCRRecipe):
        return recipe.but(samples=min(recipe.samples or 500, 500))
    return recipe.but(features=16, views=1, validate_every=2, composites=0)


@dataclass(frozen=True)
class Lab:
    scale: Literal["small", "full"] = "small"
    smoke: bool = False
    only: str = "*"

    @property
    def results(self) -> Path:
        return Path("runs/smoke/results") if self.smoke else RESULTS

    def some(self, items: Sequence[Item]) -> Sequence[Item]:
        """All of them, or two in a smoke run."""
        return items[:2] if self.smoke else items

    def stored(self, name: str, settings: Any, compute: Callable[[], Record]) -> Record | None:
        """The result kept for these settings. A missing one is computed, if `only` selects it."""
        path, settings = self.results / f"{name}.json", json.loads(json.dumps(settings))
        if path.exists() and (record := json.loads(path.read_text()))["settings"] == settings:
            return record
        if not fnmatch.fnmatch(name, self.only):
            return None
        record = {"settings": settings, "hardware": hardware(), **compute()}
        text = json.dumps(
            json.loads(json.dumps(record), parse_float=lambda x: float(f"{float(x):.5g}"))
            | {"settings": settings}
        )
        storage.write_atomically(path, f"{text}\n".encode())
        return json.loads(text)

    def run(
        self,
        name: str,
        recipe: Recipe,
        dataset: str,
        measure: Callable[[Path], Record] = lambda _: {},
    ) -> Record | None:
        """Train, resuming if cut short, and keep the results with what `measure` finds."""
        recipe = _toy(recipe) if self.smoke else recipe
        settings = {"dataset": Path(dataset).name, **recipe.flat()}

        def compute() -> Record:
            tag = storage.digest(settings, {})[:8]
            folder = Path("runs", "smoke" if self.smoke else "experiments", f"{name}-{tag}")
            train: Any = train_mcr if isinstance(recipe, MCRRecipe) else train_siamese
            results = train(recipe, open_source(dataset), RunOptions(folder, True, report=False))
            # Times are left to the benchmark, which has the machine to itself.
            for model in results.get("models", {}).values():
                del model["seconds"]
            kept = {key: results[key] for key in ("models", "splits") if key in results}
            return kept | measure(folder)

        return self.stored(name, settings, compute)

    def seeds(self, name: str, count: int, recipe: Recipe, *rest: Any) -> list[Record]:
        """`run` for seeds 0, 1, …"""
        seeds = range(1 if self.smoke else count)
        found = (self.run(f"{name}-seed{seed}", recipe.but(seed=seed), *rest) for seed in seeds)
        return [record for record in found if record]


def values(records: Sequence[Record], *keys: str) -> np.ndarray:
    for key in keys:
        records = [record[key] for record in records]
    return np.array(records, float)


def _interval(numbers: np.ndarray) -> float:
    return mean_and_interval(numbers)[1] if np.ptp(numbers) else 0.0


def accuracy(records: Sequence[Record], *keys: str, digits: int = 1) -> str:
    """Three or more seeds: the mean and its 95% interval. Two: the mean and both. One: its own."""
    if not records:
        return NOT_MEASURED
    each = 100 * values(records, *keys, "mean")
    if len(each) == 2:
        return f"{each.mean():.{digits}f} ({each[0]:.{digits}f}, {each[1]:.{digits}f})"
    # Seeds that agree exactly say only that the test set is too small to tell them apart.
    interval = _interval(each) or 100 * values(records, *keys, "interval")[0]
    return f"{each.mean():.{digits}f} ± {interval:.{digits}f}"


def over_seeds(points: dict[int, list[Record]], *keys: str) -> Line:
    """Mean accuracy in percent at each measured point, with the interval over seeds."""
    each = {x: 100 * values(records, *keys, "mean") for x, records in points.items() if records}
    return Line(
        list(each), [v.mean() for v in each.values()], [_interval(v) for v in each.values()]
    )
