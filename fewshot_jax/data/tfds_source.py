"""Preparing a tensorflow-datasets builder, and reading its records."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from fewshot_jax.data import builders  # noqa: F401  (importing registers them)
from fewshot_jax.data.cache import data_folder
from fewshot_jax.errors import FewshotError

_CHUNK = 1024


@contextlib.contextmanager
def _explained(name: str, folder: Path) -> Iterator[None]:
    """tfds and its builders fail with errors of every type, often wrapped in one another."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, FewshotError):
                raise cause from None
            if isinstance(cause, ImportError) and "tensorflow" in str(cause).lower():
                raise FewshotError(
                    f"The tfds builder {name} needs TensorFlow. From the project's folder, install "
                    "the extra: pip install '.[tensorflow]'"
                ) from error
            cause = cause.__cause__ or cause.__context__
        if isinstance(error, tfds.core.registered.DatasetNotFoundError):
            raise FewshotError(f"tfds has no data set named {name}.") from error
        first_line = str(error).strip().partition("\n")[0]
        raise FewshotError(
            f"tfds cannot read {name} ({first_line}). If its copy under {folder} is damaged, "
            "delete that copy: the next run prepares it again."
        ) from error


class Records:
    """A prepared builder's splits, read by row."""

    def __init__(self, name: str) -> None:
        self.name, root = name, data_folder()
        tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Or it asks Google for metadata.
        tfds.disable_progress_bar()
        self.folder = root / name.partition(":")[0]
        with _explained(name, self.folder), contextlib.redirect_stdout(sys.stderr):
            options = {"data_dir": root, "file_format": "array_record"}
            builder = tfds.builder(name, **options)
            if not builder.is_prepared():
                root.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(root / "fewshot.lock"):
                    builder = tfds.builder(name, **options)  # Another run may have done it by now.
                    config = tfds.download.DownloadConfig(try_download_gcs=False)
                    builder.download_and_prepare(download_config=config)
            self.features, self.splits = builder.info.features, builder.as_data_source()

    def _decode(self, name: str, stored: Any) -> Any:
        feature = self.features[name]
        if not stored.bytes_list.value:
            return np.array(stored.int64_list.value, feature.np_dtype).reshape(feature.shape)
        content = stored.bytes_list.value[0]
        return feature.decode_example_np(content) if feature.shape else content

    def read(self, split: str, rows: np.ndarray, *names: str) -> list[list[Any]]:
        """These features of each row. tfds would decode them all, at several times the cost."""
        with _explained(self.name, self.folder):
            records = self.splits[split].data_source.__getitems__(rows.tolist())
            parsed = (
                tf_example_pb2.Example.FromString(record).features.feature for record in records
            )
            return [[self._decode(name, stored[name]) for name in names] for stored in parsed]

    def scan(self, split: str, *names: str) -> Iterator[list[Any]]:
        count = len(self.splits[split])
        for start in range(0, count, _CHUNK):
            yield from self.read(split, np.arange(start, min(start + _CHUNK, count)), *names)
