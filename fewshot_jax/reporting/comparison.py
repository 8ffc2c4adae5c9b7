"""Runs side by side. Those that differ only in their seed are one group, with a mean."""

import itertools
import json
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewshot_jax._runtime import storage
from fewshot_jax._runtime.terminal import log
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation.trials import mean_and_interval
from fewshot_jax.reporting import plots
from fewshot_jax.reporting.page import Plot
from fewshot_jax.reporting.tables import LOSS_NAMES, Table

_CHECKSUMS = ("labels", "pixels", "pixel_sample")
_ABSENT = "-"


class Run(NamedTuple):
    folder: Path
    seed: Any
    accuracies: dict[str, float]  # none until it has finished
    log: list[dict[str, Any]]


class Group(NamedTuple):
    name: str
    settings: dict[str, Any]
    runs: list[Run]


def _accuracies(results: dict[str, Any]) -> dict[str, float]:
    found = {
        f"{LOSS_NAMES[loss]}, {results['split']}": model["accuracy"]
        for loss, model in results.get("models", {}).items()
    }
    for split, cells in results.get("splits", {}).items():
        trial = f"{results['ways']}-way {results['shots']}-shot"
        found |= {f"{trial} {protocol}, {split}": cell for protocol, cell in cells.items()}
    if "official" in results:
        found["official runs"] = results["official"]["model"]
    return {name: 100 * cell["mean"] for name, cell in found.items()}


def _read(folder: Path) -> tuple[dict[str, Any], Run]:
    results, log = folder / "results.json", folder / "metrics.jsonl"
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        storage.require_known_version(settings.pop("format_version"), folder)
        accuracies = _accuracies(json.loads(results.read_bytes())) if results.exists() else {}
        lines = storage.json_lines(log) if log.exists() else []
    except FewshotError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FewshotError(f"{folder} is damaged, or is no run ({error!r}).") from error
    # The first steps of `train` follow from the seed, and so does the data that --samples draws.
    settings.pop("first_steps", None)
    if settings.get("samples"):
        settings = {name: value for name, value in settings.items() if name not in _CHECKSUMS}
    return settings, Run(folder, settings.pop("seed", None), accuracies, lines)


def _folders(path: Path) -> list[Path]:
    patterns = "config.json", "*/config.json", "*/seed-*/config.json"
    if not (found := [file.parent for pattern in patterns for file in path.glob(pattern)]):
        raise FewshotError(f"{path} is no run's folder, and holds none.")
    return sorted(found)


def _names() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_uppercase, repeat=length))


def grouped(paths: Sequence[Path]) -> list[Group]:
    """From runs' folders, or folders of them."""
    groups: dict[str, Group] = {}
    names = _names()
    for folder in {each.resolve(): each for path in paths for each in _folders(path)}.values():
        settings, run = _read(folder)
        if (key := json.dumps(settings, sort_keys=True)) not in groups:
            groups[key] = Group(next(names), settings, [])
        groups[key].runs.append(run)
    return [group._replace(runs=_one_a_seed(group.runs)) for group in groups.values()]


def _one_a_seed(runs: list[Run]) -> list[Run]:
    """A repeated seed is no new evidence, and would narrow the interval."""
    kept: dict[Any, Run] = {}
    for run in sorted(runs, key=lambda run: not run.accuracies):
        if (first := kept.setdefault(run.seed, run)) is not run:
            log.warning(f"{run.folder} is left out: it repeats {first.folder}, seed and all.")
    return list(kept.values())


def members(groups: Sequence[Group]) -> Table:
    rows = [
        [
            group.name,
            str(run.folder),
            str(run.seed) if run.accuracies else f"{run.seed}, no results",
        ]
        for group in groups
        for run in group.runs
    ]
    return Table("Runs", ["group", "folder", "seed"], rows)


def differences(groups: Sequence[Group]) -> Table:
    def cell(value: Any) -> str:
        return " ".join(map(cell, value)) if isinstance(value, list) else str(value)

    rows = []
    for name in dict.fromkeys(name for group in groups for name in group.settings):
        cells = [cell(group.settings.get(name, _ABSENT)) for group in groups]
        if len(set(cells)) > 1:
            title = f"checksum of {name}" if name in _CHECKSUMS else name
            rows.append([title.replace("_", " "), *cells])
    header = ["setting", *(group.name for group in groups)]
    return Table("Settings that differ", header, rows, "" if rows else "None but the seed.")


def _summary(values: Sequence[float]) -> tuple[float, float]:
    return mean_and_interval(np.array(values)) if len(values) > 1 else (values[0], 0.0)


def results(groups: Sequence[Group]) -> Table:
    def cell(values: list[float]) -> str:
        if len(values) < 2:
            return f"{values[0]:.2f} (one seed)" if values else _ABSENT
        return "{:.2f} ± {:.2f} ({} seeds)".format(*_summary(values), len(values))

    names = dict.fromkeys(name for group in groups for run in group.runs for name in run.accuracies)
    rows = [
        [
            name,
            *(cell([r.accuracies[name] for r in g.runs if name in r.accuracies]) for g in groups),
        ]
        for name in names
    ]
    note = "± is the 95% interval of the mean over seeds. It leaves out the choice of test images."
    return Table("Accuracy, %", ["", *(group.name for group in groups)], rows, note)


def curves(groups: Sequence[Group]) -> list[Plot]:
    """A panel for each logged value, with each group's mean over seeds and its interval."""
    logged: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for group in groups:
        for line in (line for run in group.runs for line in run.log):
            model = LOSS_NAMES.get(line["stage"], "")
            for name in (name for name in line if name not in ("stage", "step")):
                is_share = name != "loss" and group.settings["command"] != "train"
                title = f"{name.replace('_', ' ')}, %" if is_share else name
                if name == "loss" and model:  # Two losses share no scale, so each gets a panel.
                    panel, label = f"{model} loss", group.name
                else:
                    panel, label = title, f"{group.name} {model}".strip()
                logged[panel][label][line["step"]].append(line[name] * (100 if is_share else 1))

    def line_of(by_step: dict[int, list[float]]) -> plots.Line:
        steps = sorted(by_step)
        return plots.Line(steps, *zip(*(_summary(by_step[step]) for step in steps), strict=True))

    panels = [
        plots.Panel("step", title.replace("$", r"\$"), {k: line_of(v) for k, v in lines.items()})
        for title, lines in logged.items()
    ]
    return [Plot("Training", plots.line_plot(panels))] if panels else []
