"""Preparing a tensorflow-datasets builder, and reading its records."""

import contextlib
import errno
import importlib.util
import inspect
import itertools
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import filelock
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data.tfds import builders, data_folder  # noqa: F401  (builders register)
from fewshot_jax.errors import FewshotError, causes

_CHUNK = 1024
# A TFRecord is its length in 8 bytes, a checksum of that in 4, its content, and a checksum in 4.
_BEFORE, _AFTER = 12, 4
# These errors are kept as text, because the ArrayRecord writer passes on nothing else.
_CANNOT_WRITE = [
    os.strerror(getattr(errno, code))
    for code in ("EACCES", "EPERM", "EROFS", "ENOSPC", "EDQUOT", "EFBIG", "ENOTDIR", "EEXIST")
]


@contextlib.contextmanager
def _explained(name: str, copy: object = None) -> Iterator[None]:
    """tfds and its builders fail with errors of every type, often wrapped in one another."""
    try:
        yield
    except Exception as error:
        for cause in causes(error):
            if isinstance(cause, FewshotError):
                raise cause from None
            if isinstance(cause, ImportError) and "array_record" in str(cause):
                raise FewshotError(f"Reading {name} needs: pip install array-record") from error
            if isinstance(cause, ImportError) and "tensorflow" in str(cause).lower():
                raise FewshotError(
                    f"The tfds builder {name} needs TensorFlow. From the project's folder, install "
                    "the extra: pip install '.[tensorflow]'"
                ) from error
        if isinstance(error, tfds.core.DatasetNotFoundError):
            raise FewshotError(
                f"tfds has no data set named {name}. For a builder of your own, give its file: "
                "tfds:PATH.py"
            ) from error
        first_line = str(error).strip().partition("\n")[0]
        advice = f" If its copy in {copy} is damaged, delete that copy and prepare it again."
        raise FewshotError(
            f"tfds cannot read {name} ({first_line}).{advice if copy else ''}"
        ) from error


def _import_builder(file: Path) -> str:
    """Run a user's builder file, and return the name that it registers."""
    if not file.is_file():
        raise FewshotError(f"There is no builder file at {file}.")
    file = file.resolve()
    # As `tfds new` lays it out, the class is called Builder and takes its folder's name.
    root, name = file.parent, file.stem
    if name == f"{root.name}_dataset_builder":
        root, name = root.parent, f"{root.name}.{name}"
    sys.path.insert(0, str(root))
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(name)
    finally:
        sys.path.remove(str(root))
    found = [
        cast(Any, each).name
        for each in vars(module).values()
        if inspect.isclass(each)
        and issubclass(each, tfds.core.DatasetBuilder)
        and each.__module__ == name
        and not inspect.isabstract(each)
    ]
    if not found:
        raise FewshotError(f"{file} defines no tfds builder, or a module has its name already.")
    return file.stem if file.stem in found else found[-1]


def _registered(name: str) -> str:
    """The name that tfds knows `name` by, once any builder of the user's own is imported."""
    file, suffix, rest = name.partition(".py")
    if suffix:
        return _import_builder(Path(file + suffix).expanduser()) + rest
    if re.match(
        r"[^/]+:(?![\d*]+\.[\d*]+\.[\d*]+(/|$))", name
    ):  # A colon, but no version after it.
        raise FewshotError(
            f"tfds:{name} has a namespace, which tfds would look up in an online index and fetch "
            "code for. Save its builder, and give that file: tfds:PATH.py"
        )
    short = re.split("[/:]", name)[0]
    if short not in tfds.list_builders(with_community_datasets=False):
        layouts = (f"{short}.py", f"{short}/{short}_dataset_builder.py", f"{short}/{short}.py")
        for folder in ("", *os.environ.get("PYTHONPATH", "").split(os.pathsep)):
            for path in (Path(folder, layout) for layout in layouts):
                if path.is_file():
                    return _import_builder(path) + name[len(short) :]
    return name


class _TFRecords:
    """TFRecord shards read by row, which tfds cannot do without TensorFlow."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self.shards, places = shards, []
        for number, shard in enumerate(shards):
            start, end = 0, shard.stat().st_size
            with shard.open("rb") as file:
                while start < end:
                    file.seek(start)
                    length = int.from_bytes(file.read(8), "little")
                    places.append((number, start + _BEFORE, length))
                    start += _BEFORE + length + _AFTER
            if start != end:
                raise ValueError(f"{shard.name} is cut off")
        self.places = np.array(places, np.int64).reshape(-1, 3)

    def __len__(self) -> int:
        return len(self.places)

    def __getitems__(self, rows: list[int]) -> list[bytes]:
        records = []
        for number, places in itertools.groupby(self.places[rows].tolist(), lambda place: place[0]):
            with self.shards[number].open("rb") as file:
                for _, start, length in places:
                    file.seek(start)
                    records.append(file.read(length))
        return records


def _prepared(name: str, root: Path) -> Any:
    """The builder of a prepared copy in `root`, which is made if there is none."""
    builder = tfds.builder(name, data_dir=root)
    if builder.is_prepared():
        return builder
    # tfds writes these two without TensorFlow. array-record has no wheels for Windows.
    file_format = "array_record" if importlib.util.find_spec("array_record") else "parquet"
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / "fewshot.lock"):
        # A new builder sees the copy that another run may have made while this one waited.
        builder = tfds.builder(name, data_dir=root, file_format=file_format)
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    return builder


def _undecoded_splits(builder: Any) -> dict[str, Any]:
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        return {
            split: _TFRecords([Path(shard) for shard in info.filepaths])
            for split, info in builder.info.splits.items()
        }
    return builder.as_data_source(deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)


class Records:
    """A builder's splits, read by row."""

    def __init__(self, name: str) -> None:
        tfds.disable_progress_bar()
        with _explained(name), contextlib.redirect_stdout(sys.stderr):
            builder = self._prepare(_registered(name), data_folder())
        self.name, self.folder, self.features = name, builder.data_dir, builder.info.features
        self._supervised = builder.info.supervised_keys or ()
        with _explained(name, self.folder):
            self.splits = _undecoded_splits(builder)

    def image_and_label(self) -> tuple[str, str]:
        """The names of the features to learn from."""
        image = "image" if "image" in self.features else self._only(tfds.features.Image, "image")
        return image, self._only(tfds.features.ClassLabel, "label")

    def _only(self, kind: type, usual: str) -> str:
        """The feature of this kind that has the usual name, or is supervised, or is alone."""
        found = [name for name, feature in self.features.items() if isinstance(feature, kind)]
        if usual in found:
            return usual
        found = [name for name in found if name in self._supervised] or found
        if not found:
            raise FewshotError(f"tfds:{self.name} has no {kind.__name__} feature.")
        if len(found) > 1:
            raise FewshotError(
                f"tfds:{self.name} has several {kind.__name__} features: {', '.join(sorted(found))}"
                f". Which is the {usual}? Name it in its builder's `supervised_keys`, and prepare "
                "the data set again."
            )
        return found[0]

    def _prepare(self, name: str, root: Path) -> Any:
        try:
            return _prepared(name, root)
        except Exception as error:
            messages = " ".join(map(str, causes(error)))
            if not (reasons := [text for text in _CANNOT_WRITE if text in messages]):
                raise
        log.warning(f"{root} cannot be written ({reasons[0]}); using a temporary folder.")
        temporary = tempfile.mkdtemp(prefix="fewshot-")
        weakref.finalize(self, shutil.rmtree, temporary, ignore_errors=True)
        return _prepared(name, Path(temporary))

    def _decode(self, name: str, stored: Any) -> Any:
        feature = self.features[name]
        if not stored.bytes_list.value:
            values = stored.int64_list.value or stored.float_list.value
            return np.array(values, feature.np_dtype).reshape(feature.shape)
        content = stored.bytes_list.value[0]
        # Image files stay encoded: tfds would give a palette's numbers in place of its colours.
        is_file = isinstance(feature, tfds.features.Image) and feature.np_dtype != np.float32
        return content if is_file or not feature.shape else feature.decode_example_np(content)

    def read(self, split: str, rows: np.ndarray, *names: str) -> list[list[Any]]:
        """These features of each row. tfds would decode them all, at several times the cost."""
        with _explained(self.name, self.folder):
            records = self.splits[split].__getitems__(rows.tolist())
            parsed = (
                tf_example_pb2.Example.FromString(record).features.feature for record in records
            )
            return [[self._decode(name, stored[name]) for name in names] for stored in parsed]

    def scan(self, split: str, *names: str) -> Iterator[list[Any]]:
        count = len(self.splits[split])
        for start in range(0, count, _CHUNK):
            yield from self.read(split, np.arange(start, min(start + _CHUNK, count)), *names)
