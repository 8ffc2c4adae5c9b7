"""Predictions as lines of a table, of JSON or of CSV, and as a sheet's pictures."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len

from fewshot_jax._runtime.terminal import printable
from fewshot_jax.embedding.answers import Prediction
from fewshot_jax.reporting.page import Tile

_MAX_LABEL_COLUMN = 32


class Format(NamedTuple):
    header: str
    line: Callable[[str, Prediction], str]  # from an image's path and its answer


def _runners_up(answer: Prediction) -> str:
    return "; ".join(f"{label} ({confidence:.3f})" for label, confidence in answer.runners_up)


def _json_line(path: str, answer: Prediction) -> str:
    others = [{"label": name, "confidence": round(p, 6)} for name, p in answer.runners_up]
    line = {"path": path, "label": answer.label, "confidence": round(answer.confidence, 6)}
    reason = {"reason": answer.reason} if answer.reason else {}
    return json.dumps(line | {"known": answer.known, "runners_up": others} | reason)


def _inert(text: str) -> str:
    """Spreadsheets run a cell that starts like a formula; an apostrophe keeps it text."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_line(path: str, answer: Prediction, *more: str) -> str:
    numbers = [f"{answer.confidence:.6f}", str(answer.known).lower()]
    cells = [path, str(answer.label), *numbers, _runners_up(answer), *more]
    csv.writer(line := io.StringIO(), lineterminator="").writerow(map(_inert, cells))
    return line.getvalue()


JSON = Format("", _json_line)
CSV = Format("path,label,confidence,known,runners_up", csv_line)


def table(paths: Sequence[str], labels: Sequence[str]) -> Format:
    """Columns that fit these paths and labels, so that rows can be shown as they come."""
    path_width = max(cell_len(printable(path)) for path in ["path", *paths])
    label_width = max(cell_len(printable(name)) for name in ["label", *labels])
    widths = path_width, min(label_width, _MAX_LABEL_COLUMN), len("confidence"), len("known"), 0

    def row(*cells: str) -> str:
        sized = zip(map(printable, cells), widths, strict=True)
        return "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in sized).rstrip()

    def line(path: str, answer: Prediction) -> str:
        known = "yes" if answer.known else "no"
        return row(path, str(answer.label), f"{answer.confidence:.3f}", known, _runners_up(answer))

    return Format(row("path", "label", "confidence", "known", "runners-up"), line)


def tiles(
    path: str,
    image: np.ndarray,
    answer: Prediction,
    examples: np.ndarray | None,
    names: Sequence[str],
) -> list[Tile]:
    verdict = f"{answer.label} ({answer.confidence:.0%})" + ("" if answer.known else ", unknown")
    return [Tile(image, f"{Path(path).name}: {verdict}", "query")] + [
        Tile(examples[row], names[row], "right" if answer.known and not place else "")
        for place, row in enumerate(answer.nearest)
        if examples is not None
    ]
