"""A gallery's file: what it holds, older formats, and the lock on it."""

from pathlib import Path
from typing import Any, NamedTuple

import filelock

from fewshot_jax._runtime import storage
from fewshot_jax.gallery.examples import Examples
from fewshot_jax.open_set import rule


class Contents(NamedTuple):
    model: Any
    model_name: str
    examples: Examples
    calibration: Examples
    rule: storage.Arrays  # empty where it is still to be fitted


def lock(path: Path) -> filelock.BaseFileLock:
    """Open to all who can enter the folder, so that one user's lock never shuts out the next."""
    path = path.resolve()
    file = path.with_name(f".{path.name}.shared-lock")
    return filelock.FileLock(file, mode=0o666, is_singleton=True)


def _under(prefix: str, arrays: storage.Arrays) -> storage.Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def _inside(prefix: str, arrays: storage.Arrays) -> storage.Arrays:
    return {k.partition("/")[2]: v for k, v in arrays.items() if k.startswith(f"{prefix}/")}


def write(path: Path, contents: Contents) -> str:
    """Returns the file's checksum."""
    model_header, model_arrays = contents.model or (None, {})
    header = {"model": model_header, "model_name": contents.model_name, "rule": rule.REVISION}
    arrays = _under("model", model_arrays) | _under("rule", contents.rule)
    for name in ("examples", "calibration"):
        examples = getattr(contents, name)
        header[name] = {"labels": examples.labels, "names": examples.names}
        arrays |= _under(name, examples.columns)
    return storage.save(path, "gallery", header, arrays)


def _from_format_1(header: dict[str, Any], arrays: storage.Arrays) -> None:
    """Its examples had no names, and its rule needed no fit."""
    labels, columns = (
        header.pop("labels"),
        {name: arrays.pop(name) for name in ("embeddings", "images")},
    )
    names = [f"{label}/{row}" for row, label in enumerate(labels)]
    header |= {"examples": {"labels": labels, "names": names}, "rule": None}
    header["calibration"] = {"labels": [], "names": []}
    arrays |= _under("examples", columns)
    arrays |= _under("calibration", {name: column[:0] for name, column in columns.items()})


def read(path: Path) -> tuple[Contents, str]:
    """With the file's checksum."""
    header, arrays, version, checksum = storage.load_whole(path, "gallery")
    if version == 1:
        _from_format_1(header, arrays)
    examples, calibration = (
        Examples(**header[name], columns=_inside(name, arrays))
        for name in ("examples", "calibration")
    )
    model = header["model"] and (header["model"], _inside("model", arrays), version)
    fitted = _inside("rule", arrays) if header["rule"] == rule.REVISION else {}
    return Contents(model, header["model_name"], examples, calibration, fitted), checksum
