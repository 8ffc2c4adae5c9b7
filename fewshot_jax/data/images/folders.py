"""Finding the images in a folder or a table, with their classes and their splits."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data.images import spreadsheets
from fewshot_jax.data.images.decoding import SUFFIXES
from fewshot_jax.errors import FewshotError

# What operating systems leave in folders, besides hidden files.
_LITTER = re.compile(
    r"\..*|__macosx|\$recycle\.bin|system volume information|@eadir|__pycache__|lost\+found"
    r"|(eh)?thumbs\.db|desktop\.ini|icon\r|.*zone\.identifier",
    re.IGNORECASE,
)
_SPLIT_NAME = re.compile(
    r"(?:(?P<prefix>.+)[-_ .])??"
    r"(?:(?P<train>train|training|trn)"
    r"|(?P<validation>val|valid|validate|validation|dev|development)"
    r"|(?P<test>test|testing|tst|eval|evaluation))"
    r"[-_ .]?(?:set|data|dataset|split|images|imgs|\d+)?"
)
UNNAMED = "unnamed-"  # starts the names of the copies that `suggest` leaves to be sorted
_Classes = list[tuple[Path, str]]  # A class's folder or lone file, and its name.
_Splits = dict[str, list[tuple[Path, str]]]  # Each split's images, with their classes.


def normal_name(name: str) -> str:
    """One spelling for names that look the same: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def split_named(name: str) -> str | None:
    """The split that a name such as `Testing`, `val2017`, `seg_train` or `train_set` stands for."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return match.lastgroup if match else None


def _splits_among(folders: list[Path]) -> dict[Path, str]:
    """Those of these sibling folders that are named for a split, each with that split.

    A word in front must be shared with another split: `seg_train` beside `seg_test` is a split,
    but `steam_train` beside `toy_train` or `blood_test` is a class.
    """
    matches = {folder: _SPLIT_NAME.fullmatch(folder.name.lower()) for folder in folders}
    named = {folder: (m["prefix"], str(m.lastgroup)) for folder, m in matches.items() if m}
    splits_with = Counter(prefix for prefix, _ in set(named.values()))
    return {
        folder: split
        for folder, (prefix, split) in named.items()
        if prefix is None or splits_with[prefix] > 1
    }


def _entries(folder: Path) -> list[Path]:
    """A folder's subfolders and files, in order, without litter."""
    paths = (path for path in folder.iterdir() if not _LITTER.fullmatch(path.name))
    return sorted(paths, key=lambda path: path.name)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  (Path.is_dir raises where it may not look)


def _is_image(path: Path) -> bool:
    """Whether the decoder gets this. It also gets broken links and locked folders, to name them."""
    if path.suffix.lower() not in SUFFIXES:
        return _is_folder(path) or not os.path.exists(path)  # noqa: PTH110
    try:
        return not path.is_fifo()  # Reading a pipe might never end.
    except OSError:
        return True


def _with_ancestors(folders: Iterable[Path]) -> set[Path]:
    return {above for folder in folders for above in (folder, *folder.parents)}


def _above(folder: Path) -> set[Path]:
    """Where the folder and all above it really are, along the way that it was reached."""
    return _with_ancestors(step.resolve() for step in (folder, *folder.absolute().parents))


def _walk(path: Path, seen: set[Path], fenced: set[Path], taken: set[Path]) -> Iterator[Path]:
    """The files below `path`, or `path` itself if it cannot be listed.

    No link is followed to a folder that was `seen`, is `fenced`, or lies within one `taken`.
    """
    try:
        entries = _entries(path)
    except OSError:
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


def image_files(path: Path) -> list[Path]:
    """`path` itself, or the images anywhere below it. One warning counts the other files."""
    if not _is_folder(path):
        return [path]
    files = list(_walk(path, set(), _above(path), set()))
    images = list(filter(_is_image, files))
    if unread := set(files) - set(images):
        types = Counter(file.suffix or "without a suffix" for file in sorted(unread))
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in types.most_common())
        log.warning(
            f"{path}: files of types that are not read are left out ({counts}), such as "
            f"{min(unread)}."
        )
    return images


def _contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """Subfolders, without links that lead back up, and loose images."""
    entries, above = _entries(folder), _above(folder)
    inner = [entry for entry in entries if _is_folder(entry)]
    loose = sorted(filter(_is_image, set(entries) - set(inner)))
    return [entry for entry in inner if entry.resolve() not in above], loose


def _unwrapped(folder: Path) -> Path:
    """The folder itself, or the one within that unpacking an archive has wrapped it round."""
    inner, (subfolders, loose) = folder, _contents(folder)
    while len(subfolders) == 1 and not loose:
        inner = subfolders[0]
        subfolders, loose = _contents(inner)
    has_splits = len(_splits_among(subfolders)) > 1
    has_classes = len(subfolders) > 1 and not loose
    return inner if has_splits or has_classes else folder


def _classes(folder: Path) -> _Classes:
    subfolders, loose = _contents(folder)
    if unnamed := [each for each in loose if each.name.startswith(UNNAMED)]:
        log.warning(f"{folder}: {len(unnamed):,} suggested images are in no class's folder yet.")
        loose = [each for each in loose if not each.name.startswith(UNNAMED)]
    named = [(each, each.name) for each in subfolders] + [(each, each.stem) for each in loose]
    return [(path, normal_name(name)) for path, name in sorted(named)]


def _split_folders(folder: Path) -> dict[str, _Classes]:
    """`train/cat/…` beside `test/cat/…`. Nothing if "train" is a class, as beside "bus"."""
    subfolders, loose = _contents(folder)
    named = _splits_among(subfolders)
    splits: dict[str, _Classes] = {}
    for subfolder, split in named.items():
        splits.setdefault(split, []).extend(_classes(_unwrapped(subfolder)))
    nested = {split for split in splits if any(_is_folder(path) for path, _ in splits[split])}
    if not nested and len(splits) < 2:
        return {}
    others = [
        each
        for each in subfolders
        if each not in named and any(map(_is_image, _walk(each, set(), _above(each), set())))
    ]
    if others and (len(splits) < 2 or not nested):
        if nested:
            log.warning(f"{next(iter(named))} is read as a class, like {others[0]}, not a split.")
        return {}
    if "train" not in nested:
        raise FewshotError(
            f"{folder} is divided into splits ({', '.join(splits)}), but has no training folder "
            "with a subfolder a class. Sort the images so, or name one split's own folder."
        )
    unused, trained = others + loose, {name for _, name in splits["train"]}
    for split, classes in splits.items():
        splits[split] = [
            (path, name) for path, name in classes if _is_folder(path) or name in trained
        ]
        unused += sorted(path for path, _ in set(classes) - set(splits[split]))
    if unused:
        more = f" and {len(unused) - 1:,} more" if len(unused) > 1 else ""
        log.warning(f"Left out, for being in no class of a split: {unused[0]}{more}.")
    return splits


def _splits_within_classes(classes: _Classes) -> dict[str, _Classes]:
    """`cat/train/…` beside `cat/test/…`, if every class is so."""
    splits: dict[str, _Classes] = {}
    for path, name in classes:
        subfolders, loose = _contents(path) if _is_folder(path) else ([], [path])
        named = _splits_among(subfolders)
        if loose or "train" not in named.values() or len(named) < len(subfolders):
            return {}
        for subfolder, split in named.items():
            splits.setdefault(split, []).append((subfolder, name))
    return splits


def _in_table(table: Path) -> _Splits:
    files: _Splits = {}
    for file, label, name in spreadsheets.read(table):
        if not (split := split_named(name)):
            raise FewshotError(f"{table}: {file} has the split {name!r}, not train, val or test.")
        files.setdefault(split, []).append((file, label))
    return files


def _in_folder(folder: Path) -> _Splits:
    if not folder.is_dir():
        hint = " One image needs a --label." if folder.suffix.lower() in SUFFIXES else ""
        raise FewshotError(f"{folder} is not a folder, or a .csv of paths and labels.{hint}")
    if not image_files(folder):
        raise FewshotError(f"{folder} holds no images. It needs a subfolder or a file a class.")
    if (inner := _unwrapped(folder)) != folder:
        log.warning(f"{folder} holds only {inner}, so that is read.")
    classes = _classes(inner)
    splits = _split_folders(inner) or _splits_within_classes(classes) or {"train": classes}
    taken = {path.resolve() for each in splits.values() for path, _ in each if _is_folder(path)}
    fenced = _with_ancestors(taken) | _above(inner)
    trained = {name for _, name in splits["train"]}
    spelling = {name.casefold(): name for name in sorted(trained)}

    files: _Splits = {}
    for split, classes in splits.items():
        owners: dict[Path, Path] = {}
        for path, _ in sorted(classes, key=lambda each: each[0].is_symlink()):
            owners.setdefault(path.resolve(), path)
        for path, name in classes:
            if _is_folder(path) and (owner := owners[path.resolve()]) != path:
                log.warning(f"{path} is left out: it is a link to the class {owner}.")
                continue
            found = list(filter(_is_image, _walk(path, set(), fenced, taken)))
            if not found and split == "train":
                raise FewshotError(f"{path} holds no images. Add one to it, or remove it.")
            # `test/Dog` is the class `dog`, unless training has a `Dog` too.
            name = name if name in trained else spelling.get(name.casefold(), name)
            files.setdefault(split, []).extend((file, name) for file in found)
    return {split: found for split, found in files.items() if found}


def split_files(source: Path) -> _Splits:
    """Each image of a folder or a table with its class, by split. Without any, all are "train"."""
    files = _in_table(source) if spreadsheets.is_table(source) else _in_folder(source)
    if "train" not in files:
        raise FewshotError(f"{source} holds no {'training ' * bool(files)}image that has a class.")
    return files


def labelled_files(source: Path) -> list[tuple[Path, str]]:
    """Each image with its class: its label in a table, or its subfolder's or its own name.

    Of a source that is divided into splits, only the training images.
    """
    splits = split_files(source)
    if others := [split for split in splits if split != "train"]:
        log.warning(f"{source}: using its training images, and not {' or '.join(others)}.")
    return splits["train"]
