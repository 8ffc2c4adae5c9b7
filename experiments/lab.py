"""Running a recipe once, keeping its result, and summarising results over seeds."""

import fnmatch
import json
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from experiments import dependence
from fewshot_jax._runtime import backend, cores, storage, terminal
from fewshot_jax.evaluation.trials import mean_and_interval
from fewshot_jax.recipes.settings import MCRRecipe, Recipe
from fewshot_jax.reporting.plots import Line
from fewshot_jax.reporting.tables import Table

Record = dict[str, Any]
Outputs = dict[str, Table | bytes]  # by name: tables for the docs' markers, and PNG figures
RESULTS = Path(__file__).with_name("results")
NOT_MEASURED = "not measured"


def hardware() -> str:
    if not backend.is_cpu():
        return f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return platform.processor()
    name = re.findall(r"model name\s*: (.*)", info.read_text()) or [platform.machine()]
    count = cores.count()
    return f"{name[0]}, {count} core{'s' * (count > 1)}"


def _toy(recipe: Any) -> Any:
    recipe = recipe.updated(steps=4, layers=("4x5s2p",), hidden=0, layerwise=())
    if isinstance(recipe, MCRRecipe):
        return recipe.updated(samples=min(recipe.samples or 500, 500))
    return recipe.updated(features=16, views=1, validate_every=2, composites=0)


@dataclass(frozen=True)
class Lab:
    scale: Literal["small", "full"] = "small"
    smoke: bool = False
    only: str = "*"

    @property
    def results(self) -> Path:
        return Path("runs/smoke/results") if self.smoke else RESULTS

    def without_running(self) -> Lab:
        """For an experiment whose data is not here: what is stored is still shown."""
        return replace(self, only="")

    def some[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """All of them, or two in a smoke run."""
        return items[:2] if self.smoke else items

    def stored(
        self,
        name: str,
        settings: Any,
        compute: Callable[[], Record],
        code: Callable[[], Any],
        defaults: dict[str, Any] | None = None,
    ) -> Record | None:
        """The result for these settings. If `only` selects it, one that is missing or that other
        `code` made is computed. A setting that the stored result predates counts as its default."""
        path, (settings, defaults) = (
            self.results / f"{name}.json",
            json.loads(json.dumps([settings, defaults])),
        )
        record = json.loads(path.read_text()) if path.exists() else None
        if record and defaults:
            earlier = defaults | record["settings"]
            record["settings"] = {key: earlier.get(key) for key in settings}
        record = record if record and record["settings"] == settings else None
        if not fnmatch.fnmatch(name, self.only):
            return record
        made_by = None if self.smoke else code()
        if record and dependence.same(record.get("code"), made_by):
            return record
        if record:
            terminal.note(f"{name}: the code has changed since this result was stored.")
        record = {"settings": settings, "code": made_by, "hardware": hardware(), **compute()}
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
            code = None if self.smoke else np.round(dependence.behaviour(recipe), 2).tolist()
            tag = storage.digest([settings, code], {})[:8]
            folder = Path("runs", "smoke" if self.smoke else "experiments", f"{name}-{tag}")
            results = dependence.train(recipe, dataset, folder)
            # Times are left to the benchmark, which has the machine to itself.
            for model in results.get("models", {}).values():
                del model["seconds"]
            kept = {key: results[key] for key in ("models", "splits") if key in results}
            return kept | measure(folder)

        code = partial(dependence.behaviour, recipe)
        return self.stored(name, settings, compute, code, dependence.defaults(recipe))

    def seeds(self, name: str, count: int, recipe: Recipe, *rest: Any) -> list[Record]:
        """`run` for seeds 0, 1, …"""
        seeds = range(1 if self.smoke else count)
        found = (self.run(f"{name}-seed{seed}", recipe.updated(seed=seed), *rest) for seed in seeds)
        return [record for record in found if record]

    def repeated(
        self,
        name: str,
        count: int,
        settings: Any,
        compute: Callable[[int], Record],
        code: Callable[[], Any],
    ) -> list[Record]:
        """`stored` for `compute(0)`, `compute(1)`, …"""
        found = (
            self.stored(f"{name}-seed{seed}", settings, partial(compute, seed), code)
            for seed in range(1 if self.smoke else count)
        )
        return [record for record in found if record]


def values(records: Sequence[Record], *keys: str) -> np.ndarray:
    for key in keys:
        records = [record[key] for record in records]
    return np.array(records, float)


def _interval(numbers: np.ndarray) -> float:
    return mean_and_interval(numbers)[1] if np.ptp(numbers) else 0.0


def mean_over_seeds(records: Sequence[Record], key: str, digits: int) -> str:
    """With its 95% interval, where there are several."""
    if not records:
        return NOT_MEASURED
    each = values(records, key)
    return f"{each.mean():.{digits}f}" + (f" ± {_interval(each):.{digits}f}" * (len(each) > 1))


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
