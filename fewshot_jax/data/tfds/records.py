"""Preparing a tensorflow-datasets builder, and reading its records."""

import contextlib
import errno
import importlib.util
import inspect
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import filelock
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import naming
from tensorflow_datasets.core.hashing import Hasher
from tensorflow_datasets.proto import tf_example_pb2

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data.cache import data_folder
from fewshot_jax.data.tfds import builders  # noqa: F401  (importing registers them)
from fewshot_jax.data.tfds.tfrecord import TFRecords
from fewshot_jax.errors import FewshotError

_CHUNK = 1024
# As text, since the record writer passes on nothing else.
_CANNOT_WRITE = [
    os.strerror(getattr(errno, code))
    for code in ("EACCES", "EPERM", "EROFS", "ENOSPC", "EDQUOT", "EFBIG", "ENOTDIR", "EEXIST")
]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


@contextlib.contextmanager
def _explained(name: str, copy: object = None) -> Iterator[None]:
    """tfds and its builders fail with errors of every type, often wrapped in one another."""
    try:
        yield
    except Exception as error:
        for cause in _causes(error):
            if isinstance(cause, FewshotError):
                raise cause from None
            if isinstance(cause, ImportError) and "tensorflow" in str(cause).lower():
                raise FewshotError(
                    f"The tfds builder {name} needs TensorFlow. From the project's folder, install "
                    "the extra: pip install '.[tensorflow]'"
                ) from error
        if isinstance(error, tfds.core.registered.DatasetNotFoundError):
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
    packaged = file.stem == f"{file.parent.name}_dataset_builder"
    root, name = file.parents[packaged], f"{file.parent.name}." * packaged + file.stem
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
    parsed = naming.parse_builder_name_kwargs(name)[0]
    if parsed.namespace:
        raise FewshotError(
            f"tfds:{name} has a namespace, which tfds would look up in an online index and fetch "
            "code for. Save its builder, and give that file: tfds:PATH.py"
        )
    short = parsed.name
    if short not in tfds.list_builders(with_community_datasets=False):
        layouts = (f"{short}.py", f"{short}/{short}_dataset_builder.py", f"{short}/{short}.py")
        for folder in ("", *os.environ.get("PYTHONPATH", "").split(os.pathsep)):
            for path in (Path(folder, layout) for layout in layouts):
                if path.is_file():
                    return _import_builder(path) + name[len(short) :]
    return name


class _InMemory(list[bytes]):
    def __getitems__(self, rows: list[int]) -> list[bytes]:
        return [self[row] for row in rows]


def _in_memory(builder: Any, downloads: Path) -> dict[str, Any]:
    """The records that preparing would write, in the same order."""
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    manager = builder._make_download_manager(downloads, config)
    splits = {}
    for split, examples in builder._split_generators(manager).items():
        hasher, serialize = Hasher(split), builder.info.features.serialize_example
        records = {
            key if builder.info.disable_shuffling else hasher.hash_key(key): serialize(example)
            for key, example in examples
        }
        splits[str(split)] = _InMemory(records[key] for key in sorted(records))
    return splits


def _prepare(name: str, root: Path) -> Any:
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / "fewshot.lock"):
        # Another run may have done it by now.
        builder = tfds.builder(name, data_dir=root, file_format="array_record")
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    return builder


def _open(name: str, root: Path) -> tuple[Any, dict[str, Any]]:
    """The builder, and each split's records: from its prepared copy, or else from memory."""
    builder = tfds.builder(name, data_dir=root)
    if builder.is_prepared() and builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        with _explained(name, builder.data_dir):
            shards = {split: info.filepaths for split, info in builder.info.splits.items()}
            return builder, {split: TFRecords([*map(Path, shards[split])]) for split in shards}
    has_array_record = importlib.util.find_spec("array_record")
    try:
        if not has_array_record:
            if not hasattr(builder, "_split_generators"):
                raise FewshotError(f"Reading {builder.data_dir} needs: pip install array-record")
            (root / "downloads").mkdir(parents=True, exist_ok=True)
            return builder, _in_memory(builder, root / "downloads")
        if not builder.is_prepared():
            builder = _prepare(name, root)
    except Exception as error:
        causes = " ".join(map(str, _causes(error)))
        if not (reason := next((text for text in _CANNOT_WRITE if text in causes), None)):
            raise
        log.warning(f"{root} cannot be written ({reason}); preparing {name} in memory.")
        with tempfile.TemporaryDirectory() as downloads:
            return builder, _in_memory(builder, Path(downloads))
    with _explained(name, builder.data_dir):
        return builder, {split: s.data_source for split, s in builder.as_data_source().items()}


class Records:
    """A builder's splits, read by row."""

    def __init__(self, name: str) -> None:
        tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Or it asks Google for metadata.
        tfds.disable_progress_bar()
        with _explained(name), contextlib.redirect_stdout(sys.stderr):
            builder, self.splits = _open(_registered(name), data_folder())
        self.name, self.folder, self.features = name, builder.data_dir, builder.info.features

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
