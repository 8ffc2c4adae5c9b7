"""The few-shot heads beside easyfsl's, on episodes of photographs with uneven queries."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments.bench.contenders import work
from experiments.bench.measures import save_episodes
from experiments.lab import Lab, Outputs, Record
from experiments.photos import samples
from fewshot_jax import episodic, evaluate
from fewshot_jax._runtime.arrays import unit_rows
from fewshot_jax.evaluation.trials import mean_and_interval
from fewshot_jax.reporting.tables import Table

PEERS = Path(os.environ.get("FEWSHOT_PEERS", ".venv-peers/bin/python"))
PROTOCOL: Any = {"ways": 5, "queries": 10, "imbalance": 2, "episodes": 200}
SHOTS, CLASS_TOKEN = (1, 5), 384
OURS = "prototypes", "matching", "ridge", "logistic", "mcr"
THEIRS = "PrototypicalNetworks", "BDCSPN", "LaplacianShot", "TIM"
GRAPHS: Any = [{"neighbours": count, "means": weight} for count in (4, 7) for weight in (0, 1)]


def measure() -> Record:
    """By head: the accuracy for each number of shots and each set."""
    found: Record = {}
    heads = {name: getattr(episodic, name) for name in OURS}
    heads |= {f"graph {n}": partial(episodic.graph, **each) for n, each in enumerate(GRAPHS)}
    sets = [samples.embedded(name) for name in samples.NAMES]
    tokens = [unit_rows(data["x"][:, :CLASS_TOKEN]) for data in sets]
    with tempfile.TemporaryDirectory() as scratch:
        paths: list[Path] = []
        for shots in SHOTS:
            # All the sets' episodes go through a head together, so that it compiles once.
            joined, start = [], 0
            for x, data in zip(tokens, sets, strict=True):
                drawn = evaluate(x, data["labels"], shots=shots, **PROTOCOL).episodes
                paths.append(Path(scratch, f"{len(paths)}.npz"))
                save_episodes(paths[-1], x, drawn)
                joined.append((start + drawn.support, start + drawn.queries, drawn.truth))
                start += len(x)
            support, queries, truth = map(np.concatenate, zip(*joined, strict=True))
            for title, head in heads.items():
                logits = episodic.over_episodes(head, np.concatenate(tokens), support, queries)
                right = (logits.argmax(2) == truth).reshape(len(sets), -1)
                found.setdefault(title, []).extend(right.mean(1).tolist())
        theirs: Any = work(PEERS, "peer_measures", work="accuracies", paths=paths, methods=THEIRS)
    return found | theirs.value


def behaviour() -> list[float]:
    x = np.random.default_rng(0).normal(size=(12, 4))
    heads = (getattr(episodic, name) for name in (*OURS, "graph"))
    return [*samples.behaviour(), *(float(head(x[:2], [0, 1], x, 2)[5, 0]) for head in heads)]


def build(lab: Lab) -> Outputs:
    if lab.smoke or not (samples.available() and PEERS.exists()):
        lab = lab.without_running()
    if not (found := lab.stored("photo-heads", [PROTOCOL, GRAPHS], measure, behaviour)):
        return {}

    def percent(name: str) -> np.ndarray:
        return 100 * np.reshape(found[name], (len(SHOTS), -1))

    graphs = np.array([percent(f"graph {n}") for n in range(len(GRAPHS))])
    # Each set is measured under the settings that are best on the other sets.
    chosen = (graphs.sum((1, 2))[:, None] - graphs.sum(1)).argmax(0)
    cells = {f"`{name}`": percent(name) for name in OURS}
    cells["`graph`"] = graphs[chosen, :, np.arange(len(chosen))].T
    cells |= {f"easyfsl's {name}": percent(name) for name in THEIRS}
    best = np.array([percent(name) for name in THEIRS])
    best = best[best.mean(2).argmax(0), np.arange(len(SHOTS))]
    rows = [[name, *(f"{each:.1f}" for each in cell.mean(1))] for name, cell in cells.items()]
    leads = ("{:+.1f} ± {:.1f}".format(*mean_and_interval(x)) for x in cells["`graph`"] - best)
    rows.append(["`graph`, less easyfsl's best", *leads])
    return {"photo-heads": Table("", ["head", "one shot", "five shots"], rows)}
