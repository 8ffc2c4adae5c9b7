"""One kind of table, for the terminal, the report and the docs; and the tables of each result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fewshot_jax._runtime.terminal import printable

Results = Mapping[str, Any]
LOSS_NAMES = {"hscore": "H-score", "logloss": "log-loss"}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def for_terminal(self) -> Any:
        """A Rich renderable."""
        from rich import box, console, table, text

        def plain(cell: str) -> text.Text:
            return text.Text(printable(cell))

        grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in self.header:
            grid.add_column(plain(name), overflow="fold")
        for row in self.rows:
            grid.add_row(*map(plain, row))
        note = [plain(self.note)] if self.note else []
        return console.Group(text.Text(printable(self.title), "bold"), grid, *note, plain(""))

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"{grid}\n\n{self.note}".strip()


def percent(accuracy: Results, digits: int = 1) -> str:
    return f"{100 * accuracy['mean']:.{digits}f} ± {100 * accuracy['interval']:.{digits}f}"


def classifier_tables(results: Results) -> list[Table]:
    models = results["models"]
    rows = [
        ["accuracy, %", *(percent(model["accuracy"], 2) for model in models.values())],
        ["training, s", *(f"{model['seconds']:.1f}" for model in models.values())],
    ]
    title = f"{results['dataset']}: {results['images']:,} {results['split']} images"
    note = "± is the 95% interval over these images, for this one seed."
    return [Table(title, ["", *(LOSS_NAMES[loss] for loss in models)], rows, note)]


def _by_split(results: Results) -> Table:
    splits = results["splits"]

    def cell(accuracy: Results) -> str:
        return f"{percent(accuracy)} (± {100 * accuracy['episode_interval']:.2f})"

    rows = [[name, *map(cell, cells.values())] for name, cells in splits.items()]
    first = next(iter(splits.values()))
    note = f"{next(iter(first.values()))['trials']:,} trials a figure."
    note += " ± is the 95% interval over classes and images, and in brackets over episodes."
    if "eval20" in splits:
        note += " eval20 contains the validation alphabets."
    title = f"{results['ways']}-way {results['shots']}-shot accuracy, %"
    how = ", ".join(
        f"{key}: {results[key]}" for key in ("views", "queries", "head") if results.get(key)
    )
    return Table(f"{title} ({how})", ["classes", *first], rows, note)


def _by_ways(results: Results) -> Table:
    by_ways = results["by_ways"]
    first = next(iter(by_ways.values()))
    header = [f"{protocol}, {who}" for protocol, cell in first.items() for who in cell]
    rows = [
        [ways, *(percent(accuracy) for cell in cells.values() for accuracy in cell.values())]
        for ways, cells in by_ways.items()
    ]
    title = f"N-way {results['shots']}-shot accuracy on {list(results['splits'])[-1]}, %"
    return Table(title, ["N", *header], rows, "pixels: nearest neighbour on the raw images.")


def _open_set(results: Results) -> Table:
    pairs, galleries = results["verification"], results["open_set"]
    # Only a calibrated model has a threshold, and so an accuracy.
    accuracies = [percent(each["accuracy"]) for each in pairs.values() if "accuracy" in each]
    rows = [["verification accuracy, %", *accuracies]] if accuracies else []
    rows += [
        ["verification AUROC", *(f"{each['auroc']:.4f}" for each in pairs.values())],
        [
            "equal error rate, %",
            *(f"{100 * each['equal_error_rate']:.2f}" for each in pairs.values()),
        ],
    ]
    measures = {
        "enrolled classes": "{enrolled}",
        "open-set AUROC": "{auroc:.4f}",
        "calibration error": "{calibration_error:.4f}",
        "enrolled called known": "{true_accept_rate:.1%}",
        "unenrolled called known": "{false_accept_rate:.1%}",
    }
    for name, form in measures.items():
        rows.append([name, *(form.format(**each) for each in galleries.values())])
    title = f"Verification and unknown images on {results['open_set_split']}"
    return Table(
        title, ["", *pairs], rows, "One example a class; half of the queries are unenrolled."
    )


def oneshot_tables(results: Results) -> list[Table]:
    tables = []
    if official := results.get("official"):
        rows = [[who, f"{100 * each['mean']:.2f}"] for who, each in official.items()]
        note = "400 fixed 20-way one-shot within-alphabet trials; one trial is 0.25 points."
        tables.append(Table("Official runs", ["", "accuracy, %"], rows, note))
    optional = {"splits": _by_split, "by_ways": _by_ways, "open_set": _open_set}
    return tables + [build(results) for key, build in optional.items() if key in results]
