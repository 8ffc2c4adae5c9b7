"""Images to try the commands on: signs that are drawn here, and crops of bundled photographs."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

Files = Iterator[tuple[str, Image.Image]]  # each with its path in a folder
_TURNS = np.linspace(0, 2 * np.pi, 40)


def _round(radius: np.ndarray, angle: np.ndarray) -> list[float]:
    return np.ravel([5 + radius * np.sin(angle), 5 - radius * np.cos(angle)], "F").tolist()


# Strokes as x, y, x, y, … on a grid of ten.
ENROLLED: dict[str, list[list[float]]] = {
    "arrow": [[1, 5, 9, 5], [6, 2, 9, 5, 6, 8]],
    "envelope": [[1, 2, 9, 2, 9, 8, 1, 8, 1, 2, 5, 6, 9, 2]],
    "fish": [[1, 5, 3, 3, 6, 3, 9, 7, 9, 3, 6, 7, 3, 7, 1, 5]],
    "house": [[2, 4, 2, 9, 8, 9, 8, 4], [1, 5, 5, 1, 9, 5], [4, 9, 4, 6, 6, 6, 6, 9]],
    "star": [_round(np.full(6, 4.5), 0.8 * np.pi * np.arange(6))],
    "umbrella": [[1, 5, 2, 2.5, 5, 1, 8, 2.5, 9, 5, 1, 5], [5, 5, 5, 9, 4, 9.5, 3, 8.5]],
}
STRANGERS: dict[str, list[list[float]]] = {
    "spiral": [_round(0.7 * _TURNS, 2.2 * _TURNS)],
    "zigzag": [[1, 8, 3, 2, 5, 8, 7, 2, 9, 8]],
}
# scikit-image's own, all in the public domain or under CC0.
_PHOTOGRAPHS = {"astronaut": "astronaut", "cat": "chelsea", "coffee": "coffee", "rocket": "rocket"}
_STRANGE_PHOTOGRAPH, _CROPS = "gravel", 8


def drawing(name: str, hand: int) -> Image.Image:
    """Each `hand` has its own tilt, tremor, size and pen."""
    rng, side = np.random.default_rng([hand, *name.encode()]), 320
    cos, sin = np.cos(tilt := rng.uniform(-0.15, 0.15)), np.sin(tilt)
    shape = np.array([[cos, sin], [-sin, cos]]) * rng.uniform(0.06, 0.085, 2) * side
    image, pen = Image.new("L", (side, side), 255), int(rng.integers(4, 11))
    phases = rng.uniform(0, 2 * np.pi, 2)
    for stroke in (ENROLLED | STRANGERS)[name]:
        corners = np.reshape(stroke, (-1, 2)) - 5.0
        points = np.linspace(corners[:-1], corners[1:], 8, axis=1).reshape(-1, 2)
        points += 0.25 * np.sin(0.8 * points[:, ::-1] + phases)
        ImageDraw.Draw(image).line((points @ shape + side / 2).ravel().tolist(), 0, pen, "curve")
    return image.reduce(2)


def _crop(name: str, number: int) -> Image.Image:
    from skimage import data

    image, rng = Image.fromarray(getattr(data, name)()), np.random.default_rng(number)
    side = rng.uniform(0.55, 0.9) * min(image.size)
    left, top = rng.random(2) * (np.array(image.size) - side)
    return image.resize((224, 224), box=(left, top, left + side, top + side))


def examples() -> Files:
    for name in ENROLLED:
        yield from ((f"{name}/{hand}.png", drawing(name, hand)) for hand in (1, 2, 3))


def photos() -> Files:
    for name, own in _PHOTOGRAPHS.items():
        yield from ((f"{name}/{n}.jpg", _crop(own, n)) for n in range(1, _CROPS + 1))


def pile() -> Files:
    """Drawings to sort: uneven numbers of each sign, shuffled, and two of no kind."""
    drawn = [(name, 10 + n) for place, name in enumerate(ENROLLED) for n in range(6 + 2 * place)]
    drawn += [(name, 10) for name in STRANGERS]
    for number, place in enumerate(np.random.default_rng(0).permutation(len(drawn)), 1):
        yield f"scan-{number:02d}.png", drawing(*drawn[place])


def new() -> Files:
    """Queries for both, with some of no enrolled class."""
    yield from ((f"drawings/{name}.png", drawing(name, 0)) for name in ENROLLED | STRANGERS)
    for name, own in (_PHOTOGRAPHS | {_STRANGE_PHOTOGRAPH: _STRANGE_PHOTOGRAPH}).items():
        yield f"photos/{name}.jpg", _crop(own, 0)
