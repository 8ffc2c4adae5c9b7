"""A rate, momentum and penalty for each layer, against one setting for all: a search of each."""

import numpy as np

from experiments import koch
from experiments.lab import Lab, Outputs, accuracy, values
from fewshot_jax.reporting.tables import Table

LAYERS = ("conv1", "conv2", "conv3", "conv4", "output", "head")
CANDIDATES = range(6)


def candidate(number: int, shared: bool) -> tuple[tuple[str, float, float, float], ...]:
    """From the part of Koch's ranges in which training neither stalls nor diverges."""
    draws = np.random.default_rng(number).uniform(
        [-2.7, 0.5, -5], [-1.3, 0.9, -3], (len(LAYERS), 3)
    )
    return tuple(
        (layer, float(f"{10**rate:.1g}"), round(float(momentum), 2), float(f"{10**penalty:.1g}"))
        for layer, (rate, momentum, penalty) in zip(
            LAYERS, draws[[0] * len(LAYERS)] if shared else draws, strict=True
        )
    )


def build(lab: Lab) -> Outputs:
    rows = []
    for kind in ("global", "layerwise"):
        scores = {}
        for number in lab.some(CANDIDATES):
            settings = candidate(number, kind == "global")
            short = koch.shortened(lab, layerwise=settings)
            if run := lab.run(f"koch-{lab.scale}-{kind}-search{number}", short, "omniglot"):
                scores[settings] = 100 * values([run], *koch.VALIDATION, "mean").item()
        if len(scores) < len(lab.some(CANDIDATES)):
            continue
        best = max(scores, key=scores.__getitem__)
        runs = koch.varied(lab, kind, layerwise=best)
        shown = [("all", *best[0][1:])] if kind == "global" else best
        chosen = "; ".join(f"{layer} {r:g}, {m:g}, {p:g}" for layer, r, m, p in shown)
        spread = f"{min(scores.values()):.1f} to {scores[best]:.1f}"
        final = [accuracy(runs, *koch.VALIDATION), accuracy(runs, "eval10 within-alphabet")]
        rows.append([kind, spread, chosen, *final])
    header = [
        "search",
        "candidates",
        "chosen rate, final momentum, penalty",
        "validation",
        "eval10",
    ]
    note = (
        f"{koch.note(lab)} 20-way within-alphabet, %. Each search ranks {len(CANDIDATES)} "
        f"candidates on validation after {koch.shortened(lab).steps:,} steps."
    )
    return {"koch-layerwise": Table("", header, rows, note)} if rows else {}
