"""Files for the whole-process cases, made once in a scratch folder."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fewshot_jax.data.settings import Preprocessing


@functools.cache
def drawings(scratch: Path, count: int) -> Path:
    """Random scribbles, in files of mixed sizes."""
    folder, rng = scratch / f"drawings-{count}", np.random.default_rng(count)
    folder.mkdir()
    for number in range(count):
        size = rng.integers(64, 160, 2)
        image = Image.new("L", size.tolist(), 255)
        ImageDraw.Draw(image).line((rng.uniform(0.1, 0.9, (6, 2)) * size).ravel().tolist(), 0, 3)
        image.save(folder / f"{number}.png")
    return folder


@functools.cache
def gallery(scratch: Path) -> Path:
    from fewshot_jax import Gallery

    Gallery().add_folder(drawings(scratch, 1000)).save(scratch / "gallery")
    return scratch / "gallery"


@functools.cache
def mnist(scratch: Path) -> Path:
    from fewshot_jax.data.sources import open_source

    arrays: dict[str, np.ndarray] = {}
    for split in ("train", "test"):
        data = open_source("mnist").load(split, Preprocessing(framing="digits"))
        arrays |= {split: np.asarray(data.images), f"{split}_labels": data.labels}
    np.savez(scratch / "mnist.npz", allow_pickle=False, **arrays)
    return scratch / "mnist.npz"


@functools.cache
def photographs(scratch: Path, count: int, width: int = 320) -> Path:
    """JPEGs of soft colour and grain, at 4:3. Past the first few, only their last bytes differ."""
    folder, rng = scratch / f"photographs-{count}-{width}", np.random.default_rng(count)
    folder.mkdir()
    different = 200 if width < 1000 else 4
    for number in range(count):
        if number >= different:
            same = (folder / f"{number % different}.jpg").read_bytes()
            (folder / f"{number}.jpg").write_bytes(same + str(number).encode())
            continue
        patches = Image.fromarray(rng.integers(0, 230, (9, 12, 3), np.uint8))
        pixels = np.asarray(patches.resize((width, width * 3 // 4)))
        grain = rng.integers(0, 16, (*pixels.shape[:2], 1), np.uint8)
        Image.fromarray(pixels.clip(0, 239) + grain).save(folder / f"{number}.jpg", quality=90)
    return folder


@functools.cache
def photo_gallery(scratch: Path, backbone: str) -> Path:
    from fewshot_jax import Gallery

    path = scratch / f"{Path(backbone).name}.gallery"
    Gallery(backbone).add_folder(photographs(scratch, 40)).save(path)
    return path


@functools.cache
def onnx_gallery(scratch: Path) -> Path:
    from fewshot_jax import Gallery

    path = scratch / "gallery.onnx"
    Gallery.load(photo_gallery(scratch, "facebook/dinov2-small")).export_answers(path)
    return path
