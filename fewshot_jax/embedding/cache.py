"""What a model has made of image files, kept on disk so that none is embedded twice.

Each entry is encrypted with a digest of its image's file. So the cache shows nothing of an image
to anyone who lacks that file, and a damaged entry fails to open instead of giving wrong numbers.
"""

import contextlib
import functools
import hashlib
import os
import sqlite3
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import safetensors.numpy
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from fewshot_jax._runtime import cores, storage
from fewshot_jax._runtime.terminal import log
from fewshot_jax.errors import FewshotError

_DEFAULT_MEGABYTES = 2000
_WAIT_SECONDS = 2  # for another process's write, which takes a hundredth of that
_EVICTED_AT_ONCE = 64


def limit() -> int:
    """In bytes; 0 where the cache is switched off."""
    given = os.environ.get("FEWSHOT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not given.isdecimal():
        raise FewshotError(f"FEWSHOT_CACHE_MB is a whole number, or 0 for no cache; not {given!r}.")
    return int(given) * 10**6


@functools.cache
def _code() -> bytes:
    """A digest of this package, since any change to it may change an embedding."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def file_digest(path: Any) -> bytes | None:
    """The SHA-256 of a file's content; None for a pipe, and what is no path or cannot be read."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None


def _version(path: Any) -> tuple[int, ...]:
    """What changes whenever a file is written or replaced."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        about = Path(path).stat()
        return about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns
    return ()


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


@contextlib.contextmanager
def _unless_unusable() -> Iterator[Path]:
    """Yields the cache's file. Whatever is wrong with it costs only time."""
    folder = os.environ.get("FEWSHOT_CACHE_DIR") or platformdirs.user_cache_path("fewshot-jax")
    path = Path(folder, "embeddings.sqlite")
    try:
        yield path
    except (sqlite3.Error, OSError) as error:
        _warn_once(f"Going on without the cache {path}: {error}.")
        if type(error) is sqlite3.DatabaseError:  # It is damaged, rather than busy or full.
            with contextlib.suppress(OSError):
                path.unlink()


class Entries:
    """The named arrays that are kept for each of some files, under one `model` key."""

    def __init__(self, model: str | None, files: Sequence[Any]) -> None:
        self.files, about = files, (model or "").encode() + _code()
        self._versions = list(map(_version, files))
        self.digests = list(cores.each(file_digest, files, threads=True))
        self.arrays: list[storage.Arrays] = [{} for _ in files]
        self._keys = {
            row: hashlib.sha256(about + digest).digest()
            for row, digest in enumerate(self.digests if model and limit() else ())
            if digest
        }
        with _unless_unusable() as path:
            if self._keys and path.exists() and path.stat().st_size:
                self._read(path)

    def _cipher(self, row: int) -> AESSIV:
        return AESSIV(self.digests[row] or b"")

    def _read(self, path: Path) -> None:
        with contextlib.closing(sqlite3.connect(path, timeout=_WAIT_SECONDS)) as database:
            database.execute("BEGIN")
            for row, key in self._keys.items():
                for [sealed] in database.execute("SELECT value FROM entries WHERE key = ?", [key]):
                    with contextlib.suppress(InvalidTag, TypeError):
                        opened = self._cipher(row).decrypt(sealed, [key])
                        self.arrays[row] = safetensors.numpy.load(opened)

    def lacking(self, name: str) -> list[int]:
        return [row for row, arrays in enumerate(self.arrays) if name not in arrays]

    def add(self, rows: list[int], made: Mapping[str, Any], failed: Container[int] = ()) -> None:
        """Give these rows an array from each column, and store all but the places that `failed`."""
        sealed = []
        for place, row in enumerate(rows):
            self.arrays[row] |= {name: np.array(column[place]) for name, column in made.items()}
            # A file that has changed since its digest was taken may have shown other pixels.
            unchanged = _version(self.files[row]) == self._versions[row]
            if (key := self._keys.get(row)) and unchanged and place not in failed:
                content = safetensors.numpy.save(self.arrays[row])
                sealed.append((key, self._cipher(row).encrypt(content, [key])))
        with _unless_unusable() as path:
            if sealed:
                _write(path, sealed)


def _write(path: Path, entries: list[tuple[bytes, bytes]]) -> None:
    """In one transaction, which also drops the oldest entries beyond the limit."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    with contextlib.closing(sqlite3.connect(path, timeout=_WAIT_SECONDS)) as database, database:
        # The journal makes a kill harmless. Waiting for the disk would only guard against power
        # cuts, after which a damaged cache is simply begun again.
        database.executescript(
            "PRAGMA synchronous = OFF; PRAGMA auto_vacuum = FULL; BEGIN IMMEDIATE;"
            "CREATE TABLE IF NOT EXISTS entries (key BLOB UNIQUE, value BLOB)"
        )
        database.executemany("REPLACE INTO entries VALUES (?, ?)", entries)
        used = (
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        evict = "DELETE FROM entries WHERE rowid < (SELECT min(rowid) FROM entries) + ?"
        while database.execute(used).fetchone()[0] > limit():
            if not database.execute(evict, [_EVICTED_AT_ONCE]).rowcount:
                break
