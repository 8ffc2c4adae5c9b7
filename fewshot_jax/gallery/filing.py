"""The folders that `suggest` and `sort` fill with copies. No image is deleted or written over."""

import hashlib
import json
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from fewshot_jax._runtime import storage
from fewshot_jax.data.images import folders
from fewshot_jax.data.images.decoding import SUFFIXES
from fewshot_jax.embedding.answers import Label
from fewshot_jax.embedding.cache import file_digest
from fewshot_jax.errors import FewshotError
from fewshot_jax.gallery.pile import UNKNOWN

TABLE, PAGE, RECORD = "table.csv", "index.html", ".sorted.json"
# What some file system refuses in a name, or hides a folder for.
_UNPORTABLE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$')
_MAX_STEM_BYTES = 200


def _key(name: object) -> str:
    """Equal for names that some file system takes for one."""
    return folders.normal_name(str(name)).casefold()


class _Names:
    """Gives out names that differ on every file system."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._clashes = set(map(_key, taken)), Counter[str]()

    def free(self, stem: str, suffix: str = "") -> str:
        stem = os.fsencode(stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
        name = stem + suffix
        while _key(name) in self._taken:
            self._clashes[stem] += 1
            name = f"{stem} ({self._clashes[stem] + 1}){suffix}"
        self._taken.add(_key(name))
        return name


def _copy(source: Path, target: Path) -> None:
    """A real copy, since an edit would reach the pile through a link. It is whole or absent."""
    partial = target.with_name(".copying")
    with storage.naming(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, partial)
        os.utime(partial, (source.stat().st_mtime,) * 2)
        partial.rename(target)


def pile_files(pile: Path, *others: Path) -> list[Path]:
    """The pile's images, without those in these other folders or in one that `sort` has filled."""
    if not pile.is_dir():
        raise FewshotError(f"{pile} is not a folder.")
    for outer in others:
        for inner in (pile, *others):
            if inner is not outer and inner.resolve().is_relative_to(outer.resolve()):
                raise FewshotError(f"{inner} is within {outer}. Give each a folder of its own.")
    apart = {other.resolve() for other in others}

    @cache
    def is_apart(folder: Path) -> bool:
        return folder != pile and (
            folder.resolve() in apart or os.path.lexists(folder / RECORD) or is_apart(folder.parent)
        )

    return [file for file in folders.image_files(pile) if not is_apart(file.parent)]


def unnamed(folder: Path) -> list[Path]:
    """The suggestions that still lie loose."""
    return [file for file in folder.glob(f"{folders.UNNAMED}*") if file.is_file()]


def has_examples(folder: Path) -> bool:
    return folder.is_dir() and bool(set(folders.image_files(folder)) - set(unnamed(folder)))


def offer(files: Sequence[Path], folder: Path) -> None:
    """Copy suggestions, numbered on from the earlier ones so that no two have one name."""
    earlier = [path.name for path in folder.rglob("*")]
    numbers = (re.match(rf"{folders.UNNAMED}(\d+)-", name) for name in earlier)
    last, names = max((int(found[1]) for found in numbers if found), default=0), _Names(earlier)
    for number, file in enumerate(files, last + 1):
        name = names.free(f"{folders.UNNAMED}{number:03d}-{file.stem}", file.suffix)
        storage.write_atomically(folder / name, file.read_bytes())


class SortedFolder:
    """A folder a class. A record says what was put where, and all else in it is the user's."""

    def __init__(self, path: Path, classes: Iterable[Label]) -> None:
        self.path, names = path, _Names([UNKNOWN, TABLE, PAGE])
        self.folders: dict[Label, str] = {}
        for label in classes:
            self.folders[label] = names.free(_UNPORTABLE.sub("_", str(label)))
        self.folders[UNKNOWN] = UNKNOWN
        record = path / RECORD
        self._record = (
            {tuple(line) for line in storage.json_lines(record)} if record.exists() else set()
        )
        there = sorted(path.rglob("*"))
        # Names are unique in the whole folder, so that dragging a file never replaces another.
        self._names = _Names(file.name for file in there)
        self._copies: dict[bytes, list[Path]] = defaultdict(list)
        for file in there:
            if file.suffix.lower() in SUFFIXES and (digest := file_digest(file)):
                self._copies[digest].append(file)

    def _entry(self, file: Path, digest: bytes) -> tuple[str, str]:
        return _key(file.relative_to(self.path)), digest.hex()

    def _is_ours(self, file: Path, digest: bytes) -> bool:
        return self._entry(file, digest) in self._record

    def _remember(self, record: set[tuple[str, str]]) -> None:
        if record != self._record:
            lines = "".join(f"{json.dumps(entry)}\n" for entry in sorted(record))
            storage.write_atomically(self.path / RECORD, lines.encode())
        self._record = record

    def corrections(self, digests: Mapping[int, bytes]) -> dict[int, Label]:
        """The class of each row whose image the user has put in a class's folder."""
        classes = {_key(folder): label for label, folder in self.folders.items()}
        return {
            row: classes[folder]
            for row, digest in digests.items()
            for file in self._copies.get(digest, ())
            if not self._is_ours(file, digest)
            and (folder := _key(file.relative_to(self.path).parts[0])) in classes
        }

    def fill(self, images: Iterable[tuple[Path, bytes, Label]]) -> list[Path]:
        """Give each file a copy in its class's folder, unless the user has placed one.

        Returns where each file's copy is.
        """
        copies, steps = {}, []
        for file, digest, label in images:
            folder, spare = self.path / self.folders[label], self._copies[digest]
            old = spare.pop(0) if spare else None
            if old and (old.parent == folder or not self._is_ours(old, digest)):
                copies[file] = old
                continue
            keeps_name = old and not os.path.lexists(folder / old.name)
            name = old.name if old and keeps_name else self._names.free(file.stem, file.suffix)
            copies[file] = folder / name
            steps.append((file, digest, old))
        # The record is ahead of the files, so that after a kill none passes for the user's.
        self._remember(
            self._record | {self._entry(copies[file], digest) for file, digest, _ in steps}
        )
        for file, _, old in steps:
            if old:
                copies[file].parent.mkdir(exist_ok=True)
                old.rename(copies[file])
            else:
                _copy(file, copies[file])
        for emptied in {old.parent for *_, old in steps if old}:
            if not any(emptied.iterdir()):
                emptied.rmdir()
        there = {_key(file.relative_to(self.path)) for file in self.path.rglob("*")}
        self._remember({entry for entry in self._record if entry[0] in there})
        return list(copies.values())

    def write(self, name: str, content: bytes) -> Path:
        """Write the table or the page; under another name if the user has changed the last one."""
        file, names = self.path / name, _Names([name])
        while os.path.lexists(file) and not self._is_ours(file, file_digest(file) or b""):
            file = self.path / names.free(Path(name).stem, file.suffix)
        entry = self._entry(file, hashlib.sha256(content).digest())
        self._remember(self._record | {entry})
        storage.write_atomically(file, content)
        self._remember({each for each in self._record if each[0] != entry[0]} | {entry})
        return file
