"""Which encoder a gallery needs, judged from its examples: the one for ink, or the backbone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fewshot_jax.data import images as image_io
from fewshot_jax.data.images import kinds
from fewshot_jax.errors import FewshotError

_SAMPLE, _SAMPLE_A_CLASS, _QUICK_SAMPLE, _KEPT_SIDE = 240, 4, 9, 256
_ALIKE = 0.75  # Redrawn ink above this cosine may well be one class.
_COLOUR_GAP = 50  # in levels of 255
_GOOD_ENOUGH = 0.95


def kept(item: Any) -> Any:
    """What can be read again later, whatever becomes of the caller's array or open file."""
    return item if image_io.is_path(item) else image_io.decode(item, _KEPT_SIDE).copy()


def _looks(items: Sequence[Any]) -> list[kinds.Look]:
    """An image that cannot be read has no say; reading it for the gallery will name it."""
    found = []
    for item in items:
        try:
            found.append(kinds.look(image_io.decode_ink(item)))
        except FewshotError:
            continue
    return found


def _is_flat_colour(item: Any) -> bool:
    try:
        pixels = np.asarray(image_io.decode(item, 32).convert("RGB"))
    except FewshotError:
        return False
    return bool(np.ptp(pixels, (0, 1)).max() < 24 < np.ptp(pixels[0, 0]))


def at_first_sight(items: Any) -> str:
    """Why these cannot be read as ink at all; empty if they can."""
    some = [
        items[i] for i in np.linspace(0, len(items) - 1, min(len(items), _QUICK_SAMPLE), dtype=int)
    ]
    if 3 * _looks(some).count("photograph") > len(some):
        return "these are photographs"
    return "these are plain colours" if 2 * sum(map(_is_flat_colour, some)) > len(some) else ""


def _colours(item: Any) -> np.ndarray:
    """How far the ink's colour, and the paper's, lie from grey."""
    pixels = np.asarray(image_io.decode(item, 64).convert("RGB"), np.float32).reshape(-1, 3)
    paper = np.median(pixels, 0)
    weights = np.abs(pixels - paper).max(1) ** 2 + 1e-6
    both = np.stack([weights @ pixels / weights.sum(), paper])
    return (both - both.mean(1, keepdims=True)).ravel()


def _sample(classes: np.ndarray) -> np.ndarray:
    order = np.argsort(classes, kind="stable")
    places = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return order[places < _SAMPLE_A_CLASS][:_SAMPLE]


def _leave_one_out(x: np.ndarray, classes: np.ndarray) -> float:
    paired = np.bincount(classes)[classes] > 1
    nearest = (x @ x.T - 2 * np.eye(len(x))).argmax(1)
    return float(np.mean((classes[nearest] == classes)[paired]))


def on_reflection(
    items: Sequence[Any], classes: np.ndarray, ink: np.ndarray, backbone: Callable[[], Any]
) -> str:
    """Why the backbone suits these examples better than their `ink` embeddings; empty if not.

    It is loaded, and so perhaps downloaded, only where ink leaves doubt.
    """
    rows = [row for row in _sample(classes) if not image_io.is_missing(items[row])]
    if len(set(classes[rows])) < 2:
        return ""
    items, ink = [items[row] for row in rows], ink[rows]
    classes = np.unique(classes[rows], return_inverse=True)[1]
    members = np.eye(classes.max() + 1)[classes].T / np.bincount(classes)[:, None]
    shapes, colours = members @ ink, np.stack([_colours(item) for item in items])
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
    alike = np.triu(shapes @ shapes.T, 1) > _ALIKE
    means = members @ colours
    within = members @ np.linalg.norm(colours - means[classes], axis=1)
    gaps = np.linalg.norm(means[:, None] - means, axis=2) - 2 * (within[:, None] + within)
    if (gaps[alike] > _COLOUR_GAP).any():
        return "some classes differ only in colour"

    looks = _looks(items[:: len(items) // 40 + 1])
    if looks.count("drawing") >= 0.7 * len(looks):
        return ""
    if len(classes) < 1.5 * len(members):  # Too few classmates to put the two to the test.
        doubt = alike.any() or np.abs(colours).max() > _COLOUR_GAP / 2 or "photograph" in looks
        return "these are not line drawings" if doubt else ""
    if (by_ink := _leave_one_out(ink, classes)) >= _GOOD_ENOUGH and not alike.any():
        return ""
    by_backbone = _leave_one_out(backbone().embed(items), classes)
    better = f"it recognises {by_backbone:.0%} of these examples, against {by_ink:.0%} as ink"
    return better if by_backbone >= by_ink else ""
