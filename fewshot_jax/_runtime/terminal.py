"""What a person sees while a command runs. Notes and progress go to stderr, results to stdout."""

import contextlib
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator

_PLAIN_LINE_SECONDS = 5


def printable(text: object) -> str:
    """Spell out characters that would steer a terminal or break a line."""
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(char) in ("RLO", "LRO")
        else char
        for char in str(text)
    )


def note(message: object) -> None:
    print("\n".join(map(printable, str(message).split("\n"))), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(
    label: str, total: int, start: int = 0, shown: bool = True
) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, detail)`: a bar on a terminal, and plain lines elsewhere."""
    if not shown:
        yield lambda *_: None
        return
    if sys.stderr.isatty():
        from rich import console
        from rich import progress as bars

        columns = (
            bars.TextColumn(label),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.description}"),
        )
        with bars.Progress(
            *columns, console=console.Console(stderr=True), refresh_per_second=4
        ) as bar:
            task = bar.add_task("", total=total, completed=start)
            yield lambda done, detail: bar.update(task, completed=done, description=detail)
        return

    # The estimate starts at the first update, which has paid for compilation.
    first: list[tuple[float, int]] = []
    due = 0.0

    def update(done: int, detail: str) -> None:
        nonlocal due
        now = time.monotonic()
        if not first:
            first.append((now, done))
            due = now + 1
        if now >= due or done == total:
            began, done_then = first[0]
            left = round((now - began) * (total - done) / max(done - done_then, 1))
            note(f"{label} {done}/{total}, {left // 60}:{left % 60:02d} left  {detail}".rstrip())
            due = now + max(_PLAIN_LINE_SECONDS, (now - began) / 20)

    yield update
