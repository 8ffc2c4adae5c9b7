"""The parts of a run's report, from its results, metrics and predictions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.images import photos
from fewshot_jax.evaluation.trials import Episodes
from fewshot_jax.reporting import plots
from fewshot_jax.reporting.page import Confusion, Pictures, Plot, Section, Tile
from fewshot_jax.reporting.plots import Line, Panel
from fewshot_jax.reporting.tables import LOSS_NAMES, Results, Table

_MAX_CONFUSION_CLASSES = 20
_MAX_SHOWN_WAYS = 40


def settings(config: Mapping[str, Any]) -> Table:
    return Table("Settings", ["setting", "value"], [[k, str(v)] for k, v in config.items()])


def curves(metrics: Sequence[Mapping[str, Any]]) -> list[Plot]:
    """A panel for each model's loss, and one for all accuracies; nothing if no step was taken."""
    panels, accuracies = [], {}
    for stage in dict.fromkeys(line["stage"] for line in metrics):
        own, label = [line for line in metrics if line["stage"] == stage], LOSS_NAMES.get(stage, "")
        panels.append(Panel("step", "training loss", {label: plots.curve(own, "loss")}))
        for name in sorted({key for line in own for key in line} - {"stage", "step", "loss"}):
            accuracies[f"{label} {name}".replace("_", " ").strip()] = plots.curve(own, name, 100)
    panels += [Panel("step", "accuracy, %", accuracies)] if accuracies else []
    return [Plot("Training", plots.line_plot(panels))] if panels else []


def confusion(
    title: str, names: Sequence[str], truth: np.ndarray, answers: np.ndarray
) -> Confusion:
    counts = Counter(zip(truth.ravel().tolist(), answers.ravel().tolist(), strict=True))
    shown, note = list(range(len(names))), "Rows are true classes, and columns are answers."
    if len(names) > _MAX_CONFUSION_CLASSES:
        worst = [label for pair, _ in counts.most_common() if pair[0] != pair[1] for label in pair]
        shown = sorted(list(dict.fromkeys(worst + shown))[:_MAX_CONFUSION_CLASSES])
        note += f" These are the {len(shown)} most confused of {len(names)} classes."
    grid = [[counts[row, column] for column in shown] for row in shown]
    return Confusion(title, [names[i] for i in shown], grid, note)


def _tile(data: Dataset, row: int, prefix: str = "", mark: str = "") -> Tile:
    name = data.class_names[data.labels[row]].replace("/", " / ")
    return Tile(photos.small(data.images[row : row + 1][0]), f"{prefix}{name}", mark)


def classifier_mistakes(model: str, data: Dataset, probabilities: np.ndarray) -> list[Section]:
    answers = probabilities.argmax(1)
    wrong = np.flatnonzero(answers != data.labels)
    worst = wrong[np.argsort(-probabilities[wrong].max(1))[:30]]
    tiles = []
    for row in worst:
        tile = _tile(data, row, "is ")
        called = f"{data.class_names[answers[row]]} ({probabilities[row].max():.0%})"
        tiles.append(tile._replace(caption=f"{tile.caption}; called {called}"))
    return [
        confusion(f"Confusion matrix, {model}", data.class_names, data.labels, answers),
        Pictures(f"Most confident mistakes, {model}", [tiles], f"{len(wrong):,} mistakes in all."),
    ]


def trial(name: str, data: Dataset, episodes: Episodes, scores: np.ndarray) -> Pictures:
    """The first trial of the first episode, with its support in order of score."""
    tiles = [_tile(data, episodes.queries[0, 0], "query: ", "query")]
    for rank, way in enumerate(np.argsort(-scores[0, 0])[:_MAX_SHOWN_WAYS]):
        mark = "right" if way == episodes.truth[0, 0] else "wrong" if rank == 0 else ""
        tiles.append(_tile(data, episodes.support[0, way, 0], f"{scores[0, 0, way]:.2f} ", mark))
    note = "The support images in order of score. The query's own class has a blue border."
    return Pictures(f"One trial: {name}", [tiles], note)


def oneshot_mistakes(
    name: str, data: Dataset, episodes: Episodes, scores: np.ndarray
) -> list[Section]:
    answers = scores.argmax(2)
    lead = scores.max(2) - np.take_along_axis(scores, episodes.truth[..., None], 2)[..., 0]
    groups: dict[int, list[Tile]] = {}
    for episode, place in zip(
        *np.unravel_index(np.argsort(-lead, None)[:60], lead.shape), strict=True
    ):
        query, support = episodes.queries[episode, place], episodes.support[episode, :, 0]
        if lead[episode, place] > 0 and len(groups) < 9 and data.labels[query] not in groups:
            groups[data.labels[query]] = [
                _tile(data, query, "query: ", "query"),
                _tile(data, support[answers[episode, place]], "chosen: ", "wrong"),
                _tile(data, support[episodes.truth[episode, place]], "right: ", "right"),
            ]
    truth = data.labels[episodes.queries]
    chosen = np.take_along_axis(data.labels[episodes.support[..., 0]], answers, 1)
    return [
        confusion(f"Confusion matrix: {name}", data.class_names, truth, chosen),
        Pictures(f"Worst mistakes: {name}", list(groups.values()), "" if groups else "None."),
    ]


def oneshot_plots(results: Results) -> list[Section]:
    def roc(key: str, label: str) -> Panel:
        lines = {
            name: Line(each["roc"]["false"], each["roc"]["true"])
            for name, each in results[key].items()
        }
        return Panel("false-accept rate", f"true-accept rate, {label}", lines, log_x=True)

    panels = {"Accuracy against N": plots.ways_panels(results["by_ways"])}
    if "open_set" in results:
        panels["ROC"] = [roc("verification", "pairs"), roc("open_set", "gallery")]
    return [Plot(title, plots.line_plot(each)) for title, each in panels.items()]
