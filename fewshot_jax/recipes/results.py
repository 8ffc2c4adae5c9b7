"""Measuring trained models on held-out data, and writing `results.json` and the report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fewshot_jax._runtime import storage, terminal
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.splits import Split
from fewshot_jax.embedding.model import Model
from fewshot_jax.evaluation import trials
from fewshot_jax.evaluation.embeddings import by_protocol
from fewshot_jax.reporting import sections, tables
from fewshot_jax.reporting.page import Section, write_page
from fewshot_jax.training.runs import Run

Results = dict[str, Any]
_WAYS, _TRIALS = 20, 10_000
_COLLAPSED_PAIR_LOSS = 0.68  # just under log 2, which is what guessing gives


def _collapse_warnings(name: str, accuracy: float, chance: float, images: float) -> list[str]:
    """A warning if guessing could have reached this accuracy on so many images."""
    luck = max(2 * (chance * (1 - chance) / images) ** 0.5, 0.1 * chance)
    # A handful of images proves nothing, but a high score on them is no sign of a collapse.
    if accuracy > chance + min(luck, (1 - chance) / 2):
        return []
    return [
        f"Warning: {name} has collapsed or not learned. Its accuracy of {accuracy:.1%} over the "
        f"classes cannot be told from chance ({chance:.1%}). Try more --steps or another "
        "--learning-rate."
    ]


def _classifier_warnings(name: str, right: np.ndarray, data: Dataset) -> list[str]:
    """By balanced accuracy, so that always naming the largest class is no better than chance."""
    present = data.counts > 0
    counts = data.counts[present]
    recalls = np.bincount(data.labels, right, len(present))[present] / counts
    effective_images = len(counts) ** 2 / np.sum(1 / counts)
    return _collapse_warnings(name, recalls.mean(), 1 / max(len(counts), 2), effective_images)


def of_classifiers(
    run: Run, split: Split, models: dict[str, Model], embed_held_out: Callable[[Model], np.ndarray]
) -> Results:
    """Score each loss's model on the held-out images, and fill the run's folder."""
    held_out = split.held_out
    results: Results = {
        "dataset": run.config["dataset"],
        "data": split.description,
        "split": split.role,
        "images": len(held_out),
        "models": {},
        "warnings": [],
    }
    probabilities = {}
    for loss, model in models.items():
        name = tables.LOSS_NAMES[loss]
        probabilities[name] = model.probabilities(embed_held_out(model))
        right = probabilities[name].argmax(1) == held_out.labels
        results["models"][loss] = {
            "accuracy": trials.proportion(right)._asdict(),
            "seconds": model.training["seconds"],
        }
        results["warnings"] += _classifier_warnings(f"the {name} model", right, held_out)

    def report() -> list[Section]:
        parts: list[Section] = [*tables.classifier_tables(results), *sections.curves(run.metrics())]
        for name, values in probabilities.items():
            parts += sections.classifier_mistakes(name, held_out, values)
        return parts

    return write(run, results, report)


def one_shot_trials(
    model: Model, embeddings: np.ndarray, data: Dataset, count: int
) -> dict[str, trials.Outcome]:
    """Trials of each protocol, with 20 classes or as many as there are."""
    ways = min(_WAYS, trials.most_ways(data))
    return by_protocol(model.compare, embeddings, data, ways, count=count)


def of_encoder(
    run: Run, split: Split, models: dict[str, Model], embed_held_out: Callable[[Model], np.ndarray]
) -> Results:
    """Run one-shot trials on the validation classes, and fill the run's folder."""
    [model], held_out = models.values(), split.held_out
    outcomes = one_shot_trials(model, embed_held_out(model), held_out, _TRIALS)
    name, hardest = next(iter(outcomes.items()))
    ways = hardest.scores.shape[2]
    warnings = _collapse_warnings("the encoder", hardest.accuracy, 1 / ways, len(held_out))
    last_loss = next((line["loss"] for line in reversed(run.metrics())), 0)
    if run.config["loss"] in ("pair", "all-pairs") and last_loss > _COLLAPSED_PAIR_LOSS:
        warnings.append(
            f"Warning: the pair loss has collapsed: {last_loss:.3f}; guessing gives 0.693."
        )
    results = {
        "dataset": run.config["dataset"],
        "data": split.description,
        "seconds": model.training["seconds"],
        "ways": ways,
        "shots": 1,
        "views": model.views,
        "splits": {"validation": {protocol: each.summary for protocol, each in outcomes.items()}},
        "warnings": warnings,
    }

    def report() -> list[Section]:
        return [
            *tables.oneshot_tables(results),
            *sections.curves(run.metrics()),
            *(sections.trial(protocol, held_out, *each) for protocol, each in outcomes.items()),
            *sections.oneshot_mistakes(f"{name}, validation", held_out, *hardest),
        ]

    return write(run, results, report)


def write(run: Run, results: Results, report: Callable[[], list[Section]]) -> Results:
    """Write `results.json`, and the report if it is wanted. Returns the results with the folder."""
    folder, config, warnings = run.folder or Path(), run.config, results.get("warnings", [])
    for warning in warnings:
        terminal.note(warning)
    storage.write_json(folder / "results.json", results)
    if run.options.report:
        title = f"{config['command']} on {Path(config['dataset']).name}"
        parts = [*report(), sections.settings(config)]
        write_page(folder / "report.html", title, [results["data"], *warnings], parts)
    return results | {"folder": str(folder)}
