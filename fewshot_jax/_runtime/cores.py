"""How many cores there are, and sharing out work on files among them."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

_FEW = 2  # A network keeps this many cores busy by itself.
_ITEMS_A_WORKER = 64  # in hand at once
_MIN_FOR_PROCESSES = 256  # They take a second to start.


def count() -> int:
    """Those that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (cores or 1) <= _FEW:
        return cores or 1
    import joblib

    return joblib.cpu_count()


def _from[Result](folder: Path, function: Callable[[Any], Result], item: Any) -> Result:
    os.chdir(folder)  # A worker outlives the call that started it, and paths may be relative.
    return function(item)


def each[Result](
    function: Callable[[Any], Result], items: Sequence[Any], threads: bool
) -> Iterator[Result]:
    """`map`, on every core.

    `threads` suit work that releases the interpreter's lock, as decoding a photograph does. Other
    work goes to processes, so `function` and `items` must pickle.
    """
    if len(items) < (2 if threads else _MIN_FOR_PROCESSES) or (workers := count()) <= _FEW:
        yield from map(function, items)
        return
    import joblib

    options: dict[str, Any] = {"backend": "threading"}
    if not threads:  # Ctrl-C is for the caller to answer.
        function = partial(_from, Path.cwd(), function)
        options = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    block = workers * _ITEMS_A_WORKER
    with joblib.Parallel(workers, return_as="generator", **options) as run:
        for start in range(0, len(items), block):
            yield from run(map(joblib.delayed(function), items[start : start + block]))
