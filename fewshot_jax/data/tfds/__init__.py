"""tensorflow-datasets: the built-in builders, their archives, and reading records."""

import os
from pathlib import Path


def data_folder() -> Path:
    """tfds's own folder, found without the second that importing it takes."""
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
