"""Time this library beside its peers, and print ratios, spread and peak memory."""

import json
import math
import re
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from experiments.bench.cases import Case, cases, has_bfloat16
from experiments.bench.contenders import Sample
from experiments.lab import RESULTS, hardware
from experiments.publish import publish
from fewshot_jax._runtime import backend, storage, terminal
from fewshot_jax.cli.console import print_tables
from fewshot_jax.reporting.tables import Table


@dataclass(frozen=True)
class Flags:
    """Time this library beside its peers."""

    peers: Path
    """The Python of the peers' environment."""
    only: str = ""
    """A regular expression: run the cases whose "group: name" it is found in."""
    publish: bool = False
    """Store the results, and write them into the docs."""


def _summary(samples: list[Sample]) -> dict[str, Any]:
    seconds = [each for sample in samples for each in sample.seconds]
    values = [sample.value for sample in samples if sample.value is not None]
    return {
        "seconds": [float(f"{x:.4g}") for x in np.quantile(seconds, [0.25, 0.5, 0.75])],
        "megabytes": round(max(sample.megabytes for sample in samples)),
        "value": float(np.mean(values)) if values else None,
    }


def measure(case: Case) -> dict[str, Any]:
    """Contenders take turns, so that a slow spell of the machine falls on all of them."""
    contenders = {"ours": case.ours} | case.peers
    if case.warm_up:
        case.ours(0)
    rounds = [[run(number) for run in contenders.values()] for number in range(case.rounds)]
    found = {who: _summary([each[i] for each in rounds]) for i, who in enumerate(contenders)}
    for who in case.peers if case.same_value else ():
        if not math.isclose(
            found["ours"]["value"], found[who]["value"], rel_tol=1e-3, abs_tol=1e-6
        ):
            raise RuntimeError(f"{case.name}: the values differ: {found}")
    return found


def _time(group: str, result: dict[str, Any]) -> str:
    low, median, high = result["seconds"]
    text = f"{median:.3g} s" if median >= 1 else f"{1000 * median:.3g} ms"
    text += f" ±{(high - low) / 2 / median:.0%}" if high > low else ""
    form = {"processes": ".2%", "training": ".2%", "pairs": ".4g", "measures": ".2%"}.get(group)
    return text + (f", {result['value']:{form}}" if form and result["value"] else "")


def table(group: str, machine: str, results: dict[str, Any]) -> Table:
    rows = []
    for name, found in results.items():
        ours, peers = found["ours"], {who: each for who, each in found.items() if who != "ours"}
        best = min(peers.values(), key=lambda each: each["seconds"][1], default=None)
        ratio = f"{best['seconds'][1] / ours['seconds'][1]:.2f}×" if best else ""
        others = "; ".join(f"{who} {_time(group, each)}" for who, each in peers.items())
        memory = " / ".join(str(each["megabytes"]) for each in (ours, best) if each)
        rows.append([name, _time(group, ours), others, ratio, memory])
    header = ["work", "ours", "against", "speed-up", "peak MB, ours / theirs"]
    return Table(group, header, rows, f"{machine}.")


def main() -> None:
    flags = tyro.cli(Flags, prog="make bench")
    platform = "cpu" if backend.is_cpu() else "gpu"
    with_type = "with" if has_bfloat16() else "without"
    machine = f"{hardware()}, {with_type} bfloat16; JAX {version('jax')}"
    path = RESULTS / f"bench-{platform}.json"
    results = json.loads(path.read_text()) if flags.publish and path.exists() else {}
    terminal.note(machine)
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases(flags.peers, Path(scratch)):
            if re.search(flags.only, f"{case.group}: {case.name}"):
                found = {case.name: measure(case)}
                terminal.note("  ".join(table(case.group, machine, found).rows[0]))
                # The rows of a table are all from one kind of machine.
                if results.get(case.group, {}).get("machine") != machine:
                    results[case.group] = {"machine": machine, "results": {}}
                results[case.group]["results"] |= found
                if flags.publish:
                    storage.write_json(path, results)
    tables = {f"bench-{platform}-{name}": table(name, **each) for name, each in results.items()}
    print_tables(tables.values())
    if flags.publish:
        publish(dict(tables))


if __name__ == "__main__":
    main()
