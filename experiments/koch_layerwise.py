"""A rate, momentum and penalty for each layer, against one setting for all: a search of each."""

import numpy as np

from experiments import koch, measures
from experiments.lab import Lab, Outputs, accuracy
from fewshot_jax.reporting.tables import Table

LAYERS = ("conv1", "conv2", "conv3", "conv4", "output", "head")
CANDIDATES = range(6)
VALIDATION = ("splits", "validation", "within-alphabet")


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
    rows, steps = [], koch.recipe(lab).steps // 5
    for kind in ("global", "layerwise"):
        name, scores = f"koch-{lab.scale}-{kind}", {}
        for number in lab.some(CANDIDATES):
            settings = candidate(number, kind == "global")
            short = koch.recipe(
                lab, layerwise=settings, steps=steps, period=steps // 100, validate_every=steps
            )
            if run := lab.run(f"{name}-search{number}", short, "omniglot"):
                scores[settings] = run["splits"]["validation"]["within-alphabet"]["mean"]
        if len(scores) < len(lab.some(CANDIDATES)):
            continue
        best = max(scores, key=scores.__getitem__)
        runs = lab.seeds(
            name, 1, koch.recipe(lab, layerwise=best), "omniglot", measures.on_test_alphabets
        )
        shown = [("all", *best[0][1:])] if kind == "global" else best
        chosen = "; ".join(f"{layer} {r:g}, {m:g}, {p:g}" for layer, r, m, p in shown)
        rows.append(
            [kind, chosen, accuracy(runs, *VALIDATION), accuracy(runs, "eval10 within-alphabet")]
        )
    header = ["search", "chosen rate, final momentum, penalty", "validation", "eval10"]
    note = (
        f"{koch.note(lab)} 20-way within-alphabet, %. Each search ranks {len(CANDIDATES)} "
        f"candidates on validation after {steps:,} steps."
    )
    return {f"koch-{lab.scale}-layerwise": Table("", header, rows, note)} if rows else {}
