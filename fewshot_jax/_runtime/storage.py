"""Files that are whole or absent: atomic writes, and arrays with a versioned, checked header."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fewshot_jax.errors import FewshotError

FORMAT_VERSION = 2
Arrays = dict[str, np.ndarray]


@contextlib.contextmanager
def _claimed(partial: Path, wait: bool) -> Iterator[None]:
    """Hold a partial file's lock, which dies with its process, and leave neither file behind."""
    import filelock

    lock = partial.with_suffix(".lock")
    held = filelock.FileLock(lock).acquire(blocking=wait)
    try:
        with held:
            yield
    finally:
        partial.unlink(missing_ok=True)
        lock.unlink(missing_ok=True)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yields a file to fill, which then replaces `path` in one step: a crash loses nothing.

    It also clears away what killed writes have left in the same folder.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    for left in path.parent.glob(f".{'[0-9a-f]' * 32}.partial"):
        with contextlib.suppress(OSError), _claimed(left, wait=False):  # Busy, or not ours.
            pass
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with _claimed(partial, wait=True):
        partial.touch()
        partial.chmod(mode := (path if path.exists() else partial).stat().st_mode)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)  # safetensors may have put a private file in its place.
        partial.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with _replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=1) + "\n").encode())


def json_lines(path: Path) -> list[Any]:
    try:
        # A kill can leave a last line without its end.
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except ValueError as error:
        raise FewshotError(f"{path} is damaged ({error}). Delete it to go on.") from error


def digest(header: Any, arrays: Mapping[str, np.ndarray]) -> str:
    """A SHA-256 of a JSON value and named arrays."""
    total = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        total.update(f"{name}{array.dtype}{array.shape}".encode())
        total.update(array.ravel().data)
    return total.hexdigest()


def require_known_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise FewshotError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade fewshot-jax to open it."
        )


def save(path: Path, kind: str, header: dict[str, Any], arrays: Mapping[str, Any]) -> str:
    """Write a safetensors file that `load` can check. Returns its checksum."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    about = {
        "kind": kind,
        "format_version": str(FORMAT_VERSION),
        "header": json.dumps(header),
        "sha256": digest(header, tensors),
    }
    with _replacing(path) as partial:
        try:
            safetensors.numpy.save_file(tensors, partial, about)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} cannot be written ({error})") from error
    return about["sha256"]


def _damaged(path: Path, kind: str, cause: object) -> FewshotError:
    return FewshotError(
        f"{path} is damaged, or is no fewshot-jax {kind} ({cause}). "
        "Restore it from a copy, or make it again."
    )


def metadata(path: Path) -> dict[str, str]:
    """What a file says of itself, unchecked; nothing where that cannot be read."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (safetensors.SafetensorError, OSError):
        return {}


def load(path: Path, kind: str) -> tuple[dict[str, Any], Arrays]:
    """The header and arrays of a file of this kind, or an error that says what is wrong with it."""
    return load_with_metadata(path, kind)[:2]


def load_with_metadata(path: Path, kind: str) -> tuple[dict[str, Any], Arrays, dict[str, str]]:
    if not path.is_file():
        raise FewshotError(f"There is no {kind} file at {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            about = file.metadata() or {}
            require_known_version(int(about["format_version"]), path)
            if about["kind"] != kind:
                raise FewshotError(f"{path} is a {about['kind']}, not a {kind}.")
            header, checksum = json.loads(about["header"]), about["sha256"]
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except FewshotError:
        raise
    except KeyError as error:
        raise _damaged(path, kind, f"its header lacks {error}") from error
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise _damaged(path, kind, error) from error
    if digest(header, arrays) != checksum:
        raise _damaged(path, kind, "its checksum does not match")
    return header, arrays, about
