"""The library's log and progress bars. The command line shows both on stderr."""

import contextlib
import logging
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator

log = logging.getLogger("fewshot_jax")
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


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextlib.contextmanager
def showing_the_log() -> Iterator[None]:
    """Print the log's messages as notes, and draw progress bars."""
    handler, level = _Notes(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # Orbax gives the root logger a handler, which would repeat each line.
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True


@contextlib.contextmanager
def progress(
    label: str, total: int, start: int = 0, shown: bool | None = None
) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, detail)`: a bar on a terminal, and plain lines elsewhere.

    By default it is shown only where the log is.
    """
    if not (log.isEnabledFor(logging.INFO) if shown is None else shown):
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
