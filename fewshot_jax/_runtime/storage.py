"""Files that are whole or absent: atomic writes, and arrays with a versioned, checked header."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fewshot_jax.errors import FewshotError

FORMAT_VERSION = 3
Arrays = dict[str, np.ndarray]


@contextlib.contextmanager
def _claimed(scratch: Path, wait: bool) -> Iterator[None]:
    """Hold a scratch folder's lock, which dies with its process, and leave neither behind."""
    import filelock

    lock = scratch.with_suffix(".lock")
    held = filelock.FileLock(lock).acquire(blocking=wait)
    try:
        with held:
            yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.unlink(missing_ok=True)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put this path in the error of a failed write. That of a full disk would name no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yields a file to fill, which then replaces `path` in one step: a crash loses nothing.

    The file lies in a scratch folder, with any temporary files that its writer makes beside it.
    The scratch folders that killed writes have left are cleared away first.
    """
    target = path.resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.saving")
    with naming(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        for left in target.parent.glob(f".{'[0-9a-f]' * 32}.saving"):
            with contextlib.suppress(OSError), _claimed(left, wait=False):  # Busy, or not ours.
                pass
        with _claimed(scratch, wait=True):
            scratch.mkdir(0o700)
            partial = scratch / "partial"
            partial.touch()
            mode = (target if target.exists() else partial).stat().st_mode
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.chmod(mode)
            partial.replace(target)


def require_replaceable(
    path: Path, kind: str, is_one: Callable[[Path], bool] | None = None
) -> None:
    """Refuse to write over anything but an empty file, or one of the same kind."""
    if not path.exists():
        return
    is_one = is_one or (lambda file: metadata(file).get("kind") == kind)
    if not path.is_file() or (path.stat().st_size and not is_one(path)):
        raise FewshotError(f"{path} exists and is not a {kind}. Choose another name.")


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
        total.update(array.ravel().view(np.uint8).data)
    return total.hexdigest()


def require_known_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise FewshotError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade fewshot-jax to open it."
        )


def save(
    path: Path,
    kind: str,
    header: dict[str, Any],
    arrays: Mapping[str, Any],
    overwrite: bool = False,
) -> str:
    """Write a safetensors file that `load` can check, and return its checksum.

    Without `overwrite`, it replaces only a file of the same kind.
    """
    if not overwrite:
        require_replaceable(path, kind)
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
            raise OSError(str(error)) from error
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
    except safetensors.SafetensorError, OSError:
        return {}


def load(path: Path, kind: str) -> tuple[dict[str, Any], Arrays]:
    """The header and arrays of a file of this kind, or an error that says what is wrong with it."""
    return load_whole(path, kind)[:2]


def load_whole(path: Path, kind: str) -> tuple[dict[str, Any], Arrays, int, str]:
    """`load`, with the format version and the checksum."""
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
    return header, arrays, int(about["format_version"]), checksum
