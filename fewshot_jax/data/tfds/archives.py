"""The official files of MNIST and Omniglot: where they come from, and how they are read."""

import gzip
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fewshot_jax.errors import FewshotError, why_download_failed

Example = dict[str, Any]
UNREADABLE = (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error)
_TIMEOUT_SECONDS = 8


class Archive(NamedTuple):
    url: str
    sha256: str
    images: int

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]


_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist"
_OMNIGLOT = "https://github.com/brendenlake/omniglot/raw/master/python"
MNIST = {
    "train": (
        Archive(
            f"{_MNIST}/train-images-idx3-ubyte.gz",
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            60_000,
        ),
        Archive(
            f"{_MNIST}/train-labels-idx1-ubyte.gz",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            60_000,
        ),
    ),
    "test": (
        Archive(
            f"{_MNIST}/t10k-images-idx3-ubyte.gz",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            10_000,
        ),
        Archive(
            f"{_MNIST}/t10k-labels-idx1-ubyte.gz",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
            10_000,
        ),
    ),
}
OMNIGLOT = {
    "background": Archive(
        f"{_OMNIGLOT}/images_background.zip",
        "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640",
        19_280,
    ),
    "evaluation": Archive(
        f"{_OMNIGLOT}/images_evaluation.zip",
        "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee",
        13_180,
    ),
    "small1": Archive(
        f"{_OMNIGLOT}/images_background_small1.zip",
        "f38eb80f801274ac2b4dff5b24289016bfaba4a7d5bb50deebf27104ad6cb8a4",
        2_720,
    ),
    "small2": Archive(
        f"{_OMNIGLOT}/images_background_small2.zip",
        "3ccaa407515a8778e5d0861875af38b17e418f301ad5bb3b5a6b65d901a41c7f",
        3_120,
    ),
    "runs": Archive(
        f"{_OMNIGLOT}/one-shot-classification/all_runs.zip",
        "437c1eeab0af8484112e1b4cc0f3d541ec727f7c47b9b202da738af9dfd6c325",
        800,
    ),
}


def _where_to_put(archive: Archive) -> str:
    mnist = [each for pair in MNIST.values() for each in pair]
    omniglot = dict.fromkeys(
        [archive, *(OMNIGLOT[k] for k in ("background", "evaluation", "runs"))]
    )
    urls = "".join(f"\n  {each.url}" for each in (mnist if archive in mnist else omniglot))
    return f"Put these files in a folder, and set FEWSHOT_ARCHIVES to that folder:{urls}"


def locate(archive: Archive, downloads: Path) -> Path:
    """The copy in `FEWSHOT_ARCHIVES`, packed or unpacked; without that, a checked download."""
    if folder := os.environ.get("FEWSHOT_ARCHIVES"):
        packed = Path(folder).expanduser() / archive.name
        for path in (packed, packed.with_suffix("")):
            if path.exists():
                return path
        raise FewshotError(f"{packed} does not exist. {_where_to_put(archive)}")

    import pooch

    mirror = os.environ.get("FEWSHOT_MIRROR")
    url = f"{mirror.rstrip('/')}/{archive.name}" if mirror else archive.url
    fetch = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS, chunk_size=1 << 16)
    try:
        return Path(pooch.retrieve(url, archive.sha256, archive.name, downloads, downloader=fetch))
    except (OSError, ValueError) as error:
        cause = "cut off or altered" if "SHA256" in str(error) else why_download_failed(error)
        raise FewshotError(
            f"The download of {url} failed ({cause}), and nothing of it was kept. "
            f"Try again, or fetch the data yourself. {_where_to_put(archive)}"
        ) from error


def read_idx(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    header = np.array([0x800 + len(shape), *shape], ">u4").tobytes()
    if not content.startswith(header):
        raise ValueError(f"it does not hold bytes of shape {shape}")
    return np.frombuffer(content, np.uint8, offset=len(header)).reshape(shape)


def _members(path: Path, pattern: str) -> Iterator[tuple[re.Match[str], bytes]]:
    """The files of a zip or a folder whose paths end in `pattern`, in order."""
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            if match := re.search(pattern + "$", file.as_posix()):
                yield match, file.read_bytes()
        return
    with zipfile.ZipFile(path) as archive:
        for name in sorted(archive.namelist()):
            if match := re.search(pattern + "$", name.replace("\\", "/")):
                yield match, archive.read(name)


def _drawing(content: bytes, alphabet: str, character: str, drawer: int) -> Example:
    image = np.asarray(Image.open(io.BytesIO(content)).convert("L"))
    if image.shape != (105, 105):
        raise ValueError(f"an image of {alphabet} has shape {image.shape}, not (105, 105)")
    return {
        "image": image[..., None],
        "alphabet": alphabet,
        "character": character,
        "drawer": drawer,
    }


def read_alphabets(path: Path) -> Iterator[Example]:
    for match, content in _members(path, r"([^/]+)/(character\d+)/\d+_(\d+)\.png"):
        yield _drawing(content, match[1], match[2], int(match[3]))


def read_runs(path: Path) -> Iterator[Example]:
    """Each run as an alphabet, whose "drawer" 1 gives the support image and 2 the query."""
    files = {match[0]: content for match, content in _members(path, r"run\d+/[\w/]+\.(png|txt)")}
    for name, answers in files.items():
        if name.endswith("class_labels.txt"):
            paths = answers.decode().split()
            for query, support in zip(paths[::2], paths[1::2], strict=True):
                for drawer, file in enumerate((support, query), 1):
                    yield _drawing(files[file], name.split("/")[0], Path(support).stem, drawer)
