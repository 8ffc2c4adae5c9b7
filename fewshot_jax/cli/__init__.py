"""The `fewshot` command."""

import argparse
import difflib
import importlib
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence

from fewshot_jax._runtime import terminal
from fewshot_jax.errors import FewshotError

COMMANDS = {
    "demo": "do both jobs on bundled data, and leave images to try the others on",
    "suggest": "copy the images of a pile that are most worth naming",
    "sort": "copy a pile of images into a folder a class, from a few examples",
    "train-mcr": "train an H-score classifier beside its log-loss baseline",
    "train-siamese": "train a one-shot encoder",
    "eval-oneshot": "measure a one-shot encoder",
    "compare": "set runs side by side: settings, means over seeds, and curves",
    "enroll": "add a folder or a CSV of examples to a gallery, or make the gallery match it",
    "predict": "name images, with a gallery or a classifier",
    "list": "show a gallery's classes",
    "remove": "remove classes or examples from a gallery",
    "rename": "give a gallery's class another name",
    "audit": "find a gallery's mislabelled examples, copies and weak classes",
    "calibrate": "show a gallery more images like its queries, to refine its confidence",
    "export": "write a gallery, a classifier or an encoder as one ONNX or jax.export file",
}
# Each other command has a file of its own name.
_SHARED_FILES = {
    **dict.fromkeys(("train-mcr", "train-siamese"), "train"),
    **dict.fromkeys(("enroll", "list", "remove", "rename", "audit", "calibrate"), "galleries"),
    **dict.fromkeys(("suggest", "sort"), "piles"),
}
_XLA_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory")


def _command(arguments: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(
        prog="fewshot",
        description="Learn from few examples in JAX.",
        epilog="`fewshot COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    first = arguments[0] if arguments and arguments[0] != "help" else "--help"
    if first == "--version":  # Looking it up is too slow to do for every command.
        from importlib.metadata import version

        print(f"fewshot-jax {version('fewshot-jax')}")
        parser.exit()
    if first not in COMMANDS and (close := difflib.get_close_matches(first, COMMANDS, 1, 0.7)):
        parser.error(f"there is no command {first!r}. Did you mean {close[0]}?")
    return parser.parse_args([first]).command


def _runner(command: str) -> Callable[[list[str]], int | None]:
    """The command's `run_NAME`, which imports what it needs only once its flags have parsed."""
    name = command.replace("-", "_")
    module = importlib.import_module(f"{__name__}.{_SHARED_FILES.get(command, name)}")
    return getattr(module, f"run_{name}")


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status. Problems that a user can mend are printed."""
    command = _command(arguments)
    try:
        with terminal.showing_the_log():
            return _runner(command)(list(arguments[1:])) or 0
    except FewshotError as error:
        terminal.note(f"Error: {error}")
    except BrokenPipeError:  # As with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        terminal.note(
            f"Error: {error.strerror or error}" + (f": {error.filename}" if error.filename else "")
        )
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not _XLA_OUT_OF_MEMORY.search(str(error)):
            raise
        terminal.note(
            "Error: there is not enough memory. Free some or, in training, lower --batch-size, "
            "--size, --layers or --features."
        )
    except KeyboardInterrupt as stop:
        terminal.note(str(stop) or "Stopped.")
        return 128 + getattr(stop, "signal_number", signal.SIGINT)
    return 1


def main() -> None:
    from fewshot_jax.cli import process

    process.configure()
    process.leave(run(sys.argv[1:]))
