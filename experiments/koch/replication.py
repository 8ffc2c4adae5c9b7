"""The `koch` recipe: its training curves, its three splits, and accuracy against N."""

import numpy as np

from experiments import koch
from experiments.lab import Lab, Outputs, Record, accuracy
from fewshot_jax import optim
from fewshot_jax.reporting.plots import Line, Panel, curve, line_plot, ways_panels
from fewshot_jax.reporting.tables import Table

SPLITS = {"validation": "78 / 91", "eval10": "78 / 89", "eval20": "74 / 91"}
WAYS = {  # The replication's network, and its pixel baseline.
    "2": ("100 / 100", "62.5 / 67.5"),
    "5": ("94 / 97", "45 / 48"),
    "6": ("87 / 95", "32.9 / 36.6"),
    "10": ("80 / 96.5", "22.5 / 26.5"),
    "15": ("82 / 94.6", "17.6 / 23.6"),
    "16": ("80.8 / 92.5", "20.3 / 20.3"),
    "20": ("74.1 / 91.8", "13.5 / 18.8"),
}


def tables(name: str, runs: list[Record], about: str) -> Outputs:
    """What `eval-oneshot` found in each run, beside the replication's figures."""
    note = f"{about} Cells are within-alphabet / unstructured accuracy, %."
    found = [run["evaluation"] for run in runs]

    def both(part: str, row: str, *who: str) -> str:
        return " / ".join(accuracy(found, part, row, each, *who) for each in found[0][part][row])

    splits = [[split, both("splits", split), theirs] for split, theirs in SPLITS.items()]
    official = accuracy(found, "official", "model")
    splits.append(["official runs", official, "Koch, with affine copies: 92.0"])
    ways = [
        [n, both("by_ways", n, "model"), model, both("by_ways", n, "pixels"), pixels]
        for n, (model, pixels) in WAYS.items()
    ]
    return {
        f"{name}-splits": Table("", ["20-way", "ours", "the replication"], splits, note),
        f"{name}-ways": Table(
            "", ["N, eval20", "ours", "the replication", "pixels", "its pixels"], ways, note
        ),
    }


def build(lab: Lab) -> Outputs:
    recipe, name = koch.recipe(lab), f"koch-{lab.scale}"
    if not (run := koch.unchanged(lab)):
        return {}
    found, metrics, settings = run["evaluation"], run["metrics"], recipe.optimization
    steps = np.linspace(0, recipe.steps - 1, 1000).astype(int)
    rate = optim.step_decay(settings.learning_rate, every=settings.period)(steps)
    momentum = optim.momentum_ramp(every=settings.period)(steps)
    validation = {
        p: curve(metrics, f"validation_{p}", 100) for p in ("within-alphabet", "unstructured")
    }
    panels = [
        Panel("step", "pair loss", {"": curve(metrics, "loss")}),
        Panel("step", "training pair accuracy, %", {"": curve(metrics, "pair_accuracy", 100)}),
        Panel("step", "20-way validation accuracy, %", validation),
        Panel("step", "learning rate", {"": Line(steps.tolist(), np.asarray(rate).tolist())}),
        Panel("step", "momentum", {"": Line(steps.tolist(), np.asarray(momentum).tolist())}),
    ]
    return {
        **tables("koch", [run], f"{koch.note(lab)} No augmentation."),
        f"{name}-training": line_plot(panels),
        f"{name}-ways-plot": line_plot(ways_panels(found["by_ways"])),
    }
