"""Finding the images in a folder, with their classes and their splits."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data.images.decoding import SUFFIXES
from fewshot_jax.errors import FewshotError

_LITTER = {"__macosx", "$recycle.bin", "system volume information", "@eadir", "__pycache__"}
_SPELLINGS = {
    "train": "train|training|trn",
    "validation": "val|valid|validate|validation|dev|development",
    "test": "test|testing|tst|eval|evaluation",
}
_Classes = list[tuple[Path, str]]  # A class's folder or lone file, and its name.


def normal_name(name: str) -> str:
    """One spelling for names that look the same: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def split_named(name: str) -> str | None:
    """The split that a name such as `Testing`, `val2017`, `seg_train` or `train_set` stands for."""
    for split, words in _SPELLINGS.items():
        pattern = rf"(.+[-_ .])?({words})[-_ .]?(set|data|dataset|split|images|imgs|\d+)?"
        if re.fullmatch(pattern, name.lower()):
            return split
    return None


def _entries(folder: Path) -> list[Path]:
    """A folder's subfolders and image files, in order, without what operating systems leave."""
    return [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith(".")
        and path.name.lower() not in _LITTER
        and (_is_folder(path) if path.suffix.lower() not in SUFFIXES else not _is_pipe(path))
    ]


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  (Path.is_dir raises where it may not look)


def _is_pipe(path: Path) -> bool:
    try:
        return path.is_fifo()
    except OSError:
        return False


def _with_ancestors(folders: Iterable[Path]) -> set[Path]:
    return {above for folder in folders for above in (folder, *folder.parents)}


def _above(folder: Path) -> set[Path]:
    """Where the folder and all above it really are, along the way that it was reached."""
    return _with_ancestors(step.resolve() for step in (folder, *folder.absolute().parents))


def _walk(path: Path, seen: set[Path], fenced: set[Path], taken: set[Path]) -> Iterator[Path]:
    """The images below `path`. Links lead to no folder twice, `fenced`, or within one `taken`."""
    try:
        entries = _entries(path)
    except OSError:  # A file, or a folder that whoever reads it will name with its cause.
        yield path
        return
    here = path.resolve()
    seen |= _with_ancestors([here])
    for entry in entries:
        if not _is_folder(entry):
            yield entry
            continue
        real = entry.resolve()
        linked = real.parent != here
        if not (real in seen or real in fenced or (linked and taken.intersection(real.parents))):
            yield from _walk(entry, seen, fenced, taken)


def image_files(path: Path) -> Iterator[Path]:
    """`path` itself, or the images anywhere below it."""
    return _walk(path, set(), _above(path), set()) if _is_folder(path) else iter([path])


def _contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """Subfolders, without links that lead back up, and loose images."""
    entries, above = _entries(folder), _above(folder)
    inner = [entry for entry in entries if _is_folder(entry)]
    loose = sorted(set(entries) - set(inner))
    return [entry for entry in inner if entry.resolve() not in above], loose


def _unwrapped(folder: Path) -> Path:
    """The folder itself, or the one within that unpacking an archive has wrapped it round."""
    inner, (subfolders, loose) = folder, _contents(folder)
    while len(subfolders) == 1 and not loose:
        inner = subfolders[0]
        subfolders, loose = _contents(inner)
    has_splits = sum(bool(split_named(each.name)) for each in subfolders) > 1
    has_classes = len(subfolders) > 1 and not loose
    return inner if has_splits or has_classes else folder


def _classes(folder: Path) -> _Classes:
    subfolders, loose = _contents(folder)
    named = [(each, each.name) for each in subfolders] + [(each, each.stem) for each in loose]
    return [(path, normal_name(name)) for path, name in sorted(named)]


def _splits_of_classes(folder: Path) -> dict[str, _Classes]:
    """`train/cat/…` beside `test/cat/…`. Nothing if "train" is a class, as beside "bus"."""
    subfolders, loose = _contents(folder)
    splits: dict[str, _Classes] = {}
    others = []
    for subfolder in subfolders:
        if split := split_named(subfolder.name):
            splits.setdefault(split, []).extend(_classes(_unwrapped(subfolder)))
        elif next(image_files(subfolder), None):
            others.append(subfolder)
    nested = {split for split in splits if any(_is_folder(path) for path, _ in splits[split])}
    if others and (len(splits) < 2 or not nested):
        if "train" in nested:
            log.warning(f"{folder}: the training folder is read as a class, like {others[0]}.")
        return {}
    if len(splits) < 2 and not nested:
        return {}
    names = {split: {name for _, name in classes} for split, classes in splits.items()}
    # Loose files are named for their class only if every split has the same ones.
    numbered = any(re.search(r"\d", name) for name in names.get("train", ()))
    lone = not nested and not numbered and all(own == names.get("train") for own in names.values())
    if "train" not in nested and not lone:
        raise FewshotError(
            f"{folder} is divided into splits ({', '.join(splits)}), but has no training folder "
            "with a subfolder a class. Sort the images so, or name one split's own folder."
        )
    if nested:
        for split, classes in splits.items():
            splits[split] = [(p, n) for p, n in classes if _is_folder(p) or n in names["train"]]
            loose += sorted({path for path, _ in set(classes) - set(splits[split])})
    if unused := others + loose:
        more = f" and {len(unused) - 1:,} more" * (len(unused) > 1)
        log.warning(f"Left out, for being in no class of a split: {unused[0]}{more}.")
    return splits


def _classes_of_splits(classes: _Classes) -> dict[str, _Classes]:
    """`cat/train/…` beside `cat/test/…`, if every class is so."""
    splits: dict[str, _Classes] = {}
    for path, name in classes:
        subfolders, loose = _contents(path) if _is_folder(path) else ([], [path])
        found = [split_named(each.name) for each in subfolders]
        if loose or "train" not in found or None in found:
            return {}
        for subfolder, split in zip(subfolders, found, strict=True):
            splits.setdefault(str(split), []).append((subfolder, name))
    return splits


def split_files(folder: Path) -> dict[str, list[tuple[Path, str]]]:
    """Each image with its class, by split. A folder without splits is all "train"."""
    if not folder.is_dir():
        raise FewshotError(f"{folder} is not a folder.")
    if (inner := _unwrapped(folder)) != folder:
        log.warning(f"{folder} holds only {inner}, so that is read.")
    classes = _classes(inner)
    splits = _splits_of_classes(inner) or _classes_of_splits(classes) or {"train": classes}
    taken = {path.resolve() for each in splits.values() for path, _ in each if _is_folder(path)}
    fenced = _with_ancestors(taken) | _above(inner)
    trained = {name for _, name in splits["train"]}
    spelling = {name.casefold(): name for name in sorted(trained)}

    files: dict[str, list[tuple[Path, str]]] = {}
    for split, classes in splits.items():
        owners: dict[Path, Path] = {}
        for path, _ in sorted(classes, key=lambda each: each[0].is_symlink()):
            owners.setdefault(path.resolve(), path)
        for path, name in classes:
            if _is_folder(path) and (owner := owners[path.resolve()]) != path:
                log.warning(f"{path} is left out: it is a link to the class {owner}.")
                continue
            found = list(_walk(path, set(), fenced, taken))
            if not found and split == "train":
                raise FewshotError(f"{path} holds no images. Add one to it, or remove it.")
            name = name if name in trained else spelling.get(name.casefold(), name)
            files.setdefault(split, []).extend((file, name) for file in found)
    if not files.get("train"):
        raise FewshotError(f"{folder} holds no images. It needs a subfolder or a file a class.")
    return {split: found for split, found in files.items() if found}


def labelled_files(folder: Path) -> list[tuple[Path, str]]:
    """Each image with its class: the name of its subfolder, or of the file if it lies loose.

    Of a folder that is divided into splits, only the training images.
    """
    splits = split_files(folder)
    if others := [split for split in splits if split != "train"]:
        log.warning(f"{folder}: using its training images, and not {' or '.join(others)}.")
    return splits["train"]
