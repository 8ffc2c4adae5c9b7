"""Finding the ink in a drawing, and redrawing it with a standard pen, size and position.

Redrawing from the centre lines is what makes paper, lighting, ink colour, pen and scale irrelevant.
"""

import numpy as np
from PIL import Image

from fewshot_jax.errors import FewshotError

_WORKING_SIDE = 96
_MIN_CONTRAST = 12  # grey levels
_AROUND = np.array([[-1, -1, -1, 0, 0, 1, 1, 1], [-1, 0, 1, -1, 1, -1, 0, 1]])[..., None]
_EVENING = 0.3
_SOLID_WIDTH = 0.4  # of the drawing's extent: a "pen" this wide is a filled shape


def _paper_is_flat(grey: np.ndarray) -> float | None:
    """The paper's one grey level, as in scans and computer drawings; otherwise None."""
    border = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]]).astype(np.int16)
    level = np.bincount(border).argmax()
    if np.mean(np.abs(border - level) <= 2) < 0.8:
        return None
    # A drawing cropped to its own outline, such as a box, has ink all round the border.
    near = (grey >= level - 2) & (grey <= level + 2)
    return float(level) if np.count_nonzero(near) > 0.4 * grey.size else None


def _against_uneven_paper(grey: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    small = Image.fromarray(grey)
    small.thumbnail((48, 48), Image.Resampling.NEAREST)
    sample = np.asarray(small, np.float32)
    # Ink is the minority: it skews the departures from the local median toward its own side.
    departures = sample - ndimage.median_filter(sample, min(15, max(sample.shape)), mode="nearest")
    light_ink = np.sum(departures**3) > 0 if min(grey.shape) > 16 else np.mean(grey) < 128
    x = ndimage.gaussian_filter(grey.astype(np.float32), min(max(grey.shape) / 400, 1))
    x = 255 - x if light_ink else x
    reach = max(max(grey.shape) // 6, 3)
    closed = ndimage.grey_closing(np.pad(x, reach, mode="edge"), 2 * reach + 1)
    paper = closed[reach:-reach, reach:-reach]
    # Light multiplies, so dark ink in a shadow counts relative to the paper there.
    contrast = (paper - x) * (1 if light_ink else (paper.max() + 16) / (paper + 16))
    noise = np.quantile(contrast, 0.25)
    return np.where(contrast > 3 * noise, contrast - noise, 0)


def find_ink(grey: np.ndarray) -> np.ndarray:
    """Ink strength from 0 to 1, whichever of ink and paper is the lighter."""
    level = _paper_is_flat(grey)
    contrast = _against_uneven_paper(grey) if level is None else np.abs(grey - np.float32(level))
    if contrast.max() < _MIN_CONTRAST:
        raise FewshotError("it is blank: no ink stands out from the background")
    return contrast / contrast.max()


def _cropped(ink: np.ndarray, threshold: float) -> np.ndarray:
    rows, columns = (np.flatnonzero(ink.max(axis) > threshold) for axis in (1, 0))
    return ink[max(rows[0] - 1, 0) : rows[-1] + 2, max(columns[0] - 1, 0) : columns[-1] + 2]


def _stroke_mask(ink: np.ndarray) -> np.ndarray:
    """The ink as a cropped mask, near the working size."""
    ink = _cropped(ink, 0.4)
    side = max(ink.shape)
    if side < _WORKING_SIDE // 4:
        zoom = _WORKING_SIDE // 2 // side + 1
        size = (zoom * ink.shape[1], zoom * ink.shape[0])
        larger = Image.fromarray(ink.astype(np.float32)).resize(size, Image.Resampling.BICUBIC)
        return np.asarray(larger) > 0.5
    if side < 2 * _WORKING_SIDE:
        return ink > 0.4
    # Any ink in a block keeps it, so that a hairline survives.
    return (
        np.asarray(Image.fromarray((ink > 0.4).astype(np.float32)).reduce(side // _WORKING_SIDE))
        > 0
    )


def centre_lines(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points (2, n) along the strokes, or round a filled shape, and the length each stands for."""
    from skimage.morphology import skeletonize

    cropped = _stroke_mask(find_ink(grey))
    mask = np.zeros((cropped.shape[0] + 2, cropped.shape[1] + 2), bool)
    mask[1:-1, 1:-1] = cropped
    lines = skeletonize(mask)
    if np.count_nonzero(mask) > _SOLID_WIDTH * max(cropped.shape) * np.count_nonzero(lines):
        inside = mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:]
        lines = np.pad(cropped & ~inside, 1)
    rows, columns = np.nonzero(lines)
    neighbours = lines[rows + _AROUND[0], columns + _AROUND[1]]
    # Thinning eats into the ends of strokes, and leaves one faint point of a dot: give that back.
    ends = np.maximum(2 - neighbours.sum(0), 0)
    lengths = (
        np.minimum(np.hypot(*_AROUND).T @ neighbours / 2, 1.42)[0] + ends * max(mask.shape) / 36
    )
    points = np.array([rows, columns], np.float32)
    return points - points.mean(1, keepdims=True), lengths.astype(np.float32)


def _draw(
    points: np.ndarray, lengths: np.ndarray, zoom: np.ndarray, centre: float, size: int, pen: float
) -> np.ndarray:
    """A Gaussian dab at each point; a straight line comes out with strength 1."""
    offsets = np.arange(size, dtype=np.float32) - (points * zoom + centre)[..., None]
    rows, columns = np.exp(np.maximum(offsets**2 / np.float32(-2 * pen**2), -20))
    return (rows.T * lengths) @ columns * (np.sqrt(zoom.prod()) / (pen * np.sqrt(2 * np.pi)))


def as_strokes(grey: np.ndarray, size: int) -> np.ndarray:
    """Light strokes on black, centred on their mean and scaled by their spread."""
    points, lengths = centre_lines(grey)
    variances = points.var(1, keepdims=True) + 1
    # Part of the way to equal spread on both axes: people vary in how tall they draw a character.
    spread = variances.mean() ** (0.5 - _EVENING / 2) * variances ** (_EVENING / 2)
    zoom = np.minimum(0.2 * size / spread, 0.5 * size / (np.abs(points).max(1, keepdims=True) + 1))
    image = _draw(points, lengths, zoom, (size - 1) / 2, size, pen=0.022 * size)
    return (np.tanh(image) * 255).astype(np.uint8)


def as_digit(grey: np.ndarray, size: int) -> np.ndarray:
    """MNIST's style: a thick light pen, in a box of 20/28 of the side, centred on its mass."""
    points, lengths = centre_lines(grey)
    zoom = np.full((2, 1), 17 / 28 * size / (np.ptp(points, axis=1).max() + 1), np.float32)
    image = _draw(points, lengths, zoom, size / 2, size, pen=0.028 * size)
    return (np.clip(2.2 * image - 0.15, 0, 1) * 255).astype(np.uint8)


def in_digit_style(images: np.ndarray) -> np.ndarray:
    """Which of these (n, size, size) images are like MNIST's own, and need no redrawing."""
    size = images.shape[1]
    profiles = np.stack([images.sum(axis, dtype=np.float32) for axis in (1, 2)])
    centres = profiles @ np.arange(size) / np.maximum(profiles.sum(2), 1)
    inked = profiles > 0
    extent = (size - inked.argmax(2) - inked[..., ::-1].argmax(2)).max(0) / size
    centred = (np.abs(centres - size / 2) < size / 28).all(0)
    return centred & (extent > 0.55) & (extent < 0.76) & (images.max((1, 2)) > 200)


def is_line_drawing(grey: np.ndarray) -> bool:
    """Whether this is thin ink on paper, and not a photograph of a thing."""
    try:
        ink = find_ink(grey)
    except FewshotError:
        return False
    mask = _cropped(ink, 0.4) > 0.2
    edges = np.count_nonzero(np.diff(mask, axis=0)) + np.count_nonzero(np.diff(mask, axis=1))
    pen = 2 * mask.sum() / max(int(edges), 1) / max(mask.shape)
    return bool(np.mean(ink > 0.1) < 0.25 and pen < 0.17)
