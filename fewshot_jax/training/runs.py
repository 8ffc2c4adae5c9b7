"""A run's folder: claiming it, its settings, and its log of metrics."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from fewshot_jax._runtime import storage
from fewshot_jax._runtime.settings import flag
from fewshot_jax._runtime.terminal import log
from fewshot_jax.errors import FewshotError
from fewshot_jax.training.settings import RunOptions

_LOCK = ".lock"
_RUNS = Path("runs")
Config = dict[str, Any]
_NOT_FLAGS = {
    "command": "the command",
    "labels": "the checksum of the training labels",
    "pixels": "the checksum of the training pixels",
    "pixel_sample": "the checksum of a sample of the training pixels",
}


class Run:
    """An open run. One without a folder, as on all hosts but the first, writes nothing."""

    def __init__(self, folder: Path | None, config: Config, options: RunOptions) -> None:
        self.folder, self.config, self.options = folder, config, options
        self._board: Any = None
        self._unsaved: list[dict[str, Any]] = []

    def metrics(self) -> list[dict[str, Any]]:
        if self.folder is None or not (path := self.folder / "metrics.jsonl").exists():
            return list(self._unsaved)
        return storage.json_lines(path)

    def rewind(self, stage: str, step: int) -> None:
        """Forget what `stage` logged after `step`, since those steps will be taken again."""
        if self.folder is None:
            return
        kept = [line for line in self.metrics() if line["stage"] != stage or line["step"] <= step]
        lines = "".join(json.dumps(line) + "\n" for line in kept)
        storage.write_atomically(self.folder / "metrics.jsonl", lines.encode())
        if self.options.tensorboard:
            self.close()
            folder = self.folder / "tensorboard" / stage
            self._board = _summary_writer()(str(folder), purge_step=step + 1)

    def log(self, stage: str, step: int, values: dict[str, float]) -> None:
        line = {"stage": stage, "step": step, **values}
        if self.folder is None:
            self._unsaved.append(line)
            return
        path = self.folder / "metrics.jsonl"
        with storage.naming(path), path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        if self._board:
            self._board.close()


class Stage(NamedTuple):
    """One model's training within a run."""

    run: Run
    name: str
    keeps_last_step: bool = False  # as a checkpoint, where no saved model marks the stage as done

    @property
    def checkpoints(self) -> Path | None:
        return self.run.folder / "checkpoints" / self.name if self.run.folder else None

    def history(self) -> list[dict[str, Any]]:
        own = (line for line in self.run.metrics() if line["stage"] == self.name)
        return [{key: value for key, value in line.items() if key != "stage"} for line in own]


def _summary_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise FewshotError(
            "--tensorboard needs an extra. From the project's folder: pip install '.[tensorboard]'"
        ) from None
    return SummaryWriter


def default_folder(name: str, resume: bool) -> Path:
    """runs/NAME-1, -2, …: a new one, or the latest to resume."""
    found = (_RUNS.glob(f"{name}-*/{inside}") for inside in ("config.json", "seed-*"))
    earlier = (path.parent.name for path in itertools.chain(*found))
    suffixes = (folder.removeprefix(f"{name}-") for folder in earlier)
    last = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    for number in itertools.count(max(last, 1) if resume else last + 1):
        with contextlib.suppress(FileExistsError):
            (folder := _RUNS / f"{name}-{number}").mkdir(parents=True, exist_ok=resume)
            break
    return folder


def _changed_flags(earlier: Config, now: Config) -> list[str]:
    return [
        f"{_NOT_FLAGS.get(name, flag(name))} was {earlier[name]}, and is {value}"
        for name, value in now.items()
        if earlier.get(name, value) != value
    ]


def _require_same_run(path: Path, config: Config, differences: Callable[..., list[str]]) -> None:
    try:
        earlier = json.loads(path.read_bytes())
        storage.require_known_version(earlier.pop("format_version"), path)
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError) as error:
        raise FewshotError(
            f"{path.parent} holds no run that can be resumed: {path.name} is missing or damaged. "
            "Choose another folder."
        ) from error
    if found := differences(earlier, json.loads(json.dumps(config))):
        raise FewshotError(f"Cannot resume {path.parent}: {'; '.join(found[:6])}.")


@contextlib.contextmanager
def open_run(
    config: Config,
    options: RunOptions,
    differences: Callable[[Config, Config], list[str]] = _changed_flags,
) -> Iterator[Run]:
    """Claim a folder that is empty or, with `resume`, holds this same run.

    `differences(earlier, config)` says how an earlier run is not this one.
    A run that fails before it has a checkpoint or a result leaves nothing.
    """
    if options.tensorboard:
        _summary_writer()
    top = options.out or _RUNS
    made = [path for path in (top, *top.parents) if not path.exists()]
    folder = options.out or default_folder(config["command"], options.resume)
    if folder.is_file():
        raise FewshotError(f"{folder} is a file; a run needs a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise FewshotError(f"Another run is using {folder}. Choose another folder.") from None
    try:
        with lock:
            try:
                _begin(folder, config, options, differences)
                with contextlib.closing(Run(folder, config, options)) as run:
                    yield run
            except BaseException:
                _clear_false_start(folder)
                if not (folder / "config.json").exists():
                    with contextlib.suppress(OSError):  # Windows deletes it on release.
                        (folder / _LOCK).unlink()
                raise
    except BaseException:
        for path in made if options.out else [folder, *made]:
            with contextlib.suppress(OSError):  # It is not empty.
                path.rmdir()
        raise


def _begin(folder: Path, config: Config, options: RunOptions, differences: Any) -> None:
    _clear_false_start(folder)  # One that was killed could not do that itself.
    if not _contents(folder):
        if options.resume and config["command"] != "train":
            log.info(f"{folder} holds nothing to resume, so the run starts there.")
        versioned = {"format_version": storage.FORMAT_VERSION, **config}
        storage.write_json(folder / "config.json", versioned)
    elif options.resume:
        _require_same_run(folder / "config.json", config, differences)
    else:
        hint = ", or add --resume to go on with it" if "steps" in config else ""
        raise FewshotError(f"{folder} is not empty. Choose another --out{hint}.")


def _clear_false_start(folder: Path) -> None:
    """Empty a folder that holds only a run's settings and first log lines."""
    names = set(_contents(folder))
    if names - {"config.json", "metrics.jsonl", "tensorboard", "checkpoints"}:
        return
    # Orbax gives a checkpoint its step's name only once it is whole.
    if any("tmp" not in path.name for path in folder.glob("checkpoints/*/*")):
        return
    try:
        config = json.loads((folder / "config.json").read_bytes())
        ours = "command" in config and config["format_version"] <= storage.FORMAT_VERSION
    except OSError, ValueError, KeyError, TypeError:
        return
    # The settings go last: they are what marks the rest as ours.
    for name in [*names - {"config.json"}, "config.json"] if ours else ():
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink()


def _contents(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if not path.name.startswith(".")]
