"""Printing predictions as they come: a table, JSON lines, CSV, or a sheet's pictures."""

import csv
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from rich.cells import cell_len

from fewshot_jax._runtime.terminal import printable
from fewshot_jax.embedding.answers import Prediction
from fewshot_jax.reporting.page import Tile

Writer = Callable[[str, Prediction], None]
_MAX_LABEL_COLUMN = 32


def _runners_up(answer: Prediction) -> str:
    return "; ".join(f"{label} ({confidence:.3f})" for label, confidence in answer.runners_up)


def json_writer() -> Writer:
    def write(path: str, answer: Prediction) -> None:
        others = [{"label": name, "confidence": round(p, 6)} for name, p in answer.runners_up]
        line = {"path": path, "label": answer.label, "confidence": round(answer.confidence, 6)}
        reason = {"reason": answer.reason} if answer.reason else {}
        print(json.dumps(line | {"known": answer.known, "runners_up": others} | reason))

    return write


def _inert(text: str) -> str:
    """Spreadsheets run a cell that starts like a formula; an apostrophe keeps it text."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_writer() -> Writer:
    rows = csv.writer(sys.stdout, lineterminator="\n")
    rows.writerow(["path", "label", "confidence", "known", "runners_up"])

    def write(path: str, answer: Prediction) -> None:
        numbers = [f"{answer.confidence:.6f}", str(answer.known).lower()]
        rows.writerow(
            [_inert(path), _inert(str(answer.label)), *numbers, _inert(_runners_up(answer))]
        )

    return write


def table_writer(paths: Sequence[str], labels: Sequence[str]) -> Writer:
    path_width = max(cell_len(printable(path)) for path in ["path", *paths])
    label_width = min(
        max(cell_len(printable(name)) for name in ["label", *labels]), _MAX_LABEL_COLUMN
    )

    def line(*cells: str) -> None:
        sized = zip(map(printable, cells), (path_width, label_width, 10, 5, 0), strict=True)
        print("  ".join(cell + " " * (width - cell_len(cell)) for cell, width in sized).rstrip())

    def write(path: str, answer: Prediction) -> None:
        known = "yes" if answer.known else "no"
        line(path, str(answer.label), f"{answer.confidence:.3f}", known, _runners_up(answer))

    line("path", "label", "confidence", "known", "runners-up")
    return write


def tiles(
    path: str, image: np.ndarray, answer: Prediction, examples: np.ndarray, names: Sequence[str]
) -> list[Tile]:
    verdict = f"{answer.label} ({answer.confidence:.0%})" + ("" if answer.known else ", unknown")
    return [Tile(image, f"{Path(path).name}: {verdict}", "query")] + [
        Tile(examples[row], names[row], "right" if answer.known and not place else "")
        for place, row in enumerate(answer.nearest)
    ]
