"""Finding the ink in a drawing, and redrawing it with a standard pen, size and position.

Redrawing from the centre lines is what makes paper, lighting, ink colour, pen and scale irrelevant.
"""

import numpy as np
from PIL import Image

from fewshot_jax.errors import FewshotError

_WORKING_SIDE = 96
_MIN_CONTRAST = 12  # grey levels
_AROUND = np.array([[-1, -1, -1, 0, 0, 1, 1, 1], [-1, 0, 1, -1, 1, -1, 0, 1]])[..., None]
_SOLID_PEN = 0.3  # Filled shapes are typically wider than this share of their extent.
# A pen's widest point is under this share of the drawing's extent, and this multiple of its usual.
_THICKEST_PEN, _UNEVEN_PEN = 0.35, 2.0
_FAINT, _MOST_INKED = 0.1, 0.35  # Strokes cover less of a page than this, even counting faint ink.
# As shares of a drawing's extent: dirt is smaller than this, and further from it than this.
_SPECK_SIZE, _SPECK_DISTANCE = 0.25, 1.0


def in_grey(image: Image.Image) -> np.ndarray:
    """Brightness; or one colour channel, where ink and paper differ in little but colour."""
    if image.mode == "L":
        return np.asarray(image)
    bands = [np.asarray(band) for band in (image.convert("L"), *image.split())]
    return bands[np.argmax([np.ptp(band) for band in bands] * np.array([3, 1, 1, 1]))]


def _paper_is_flat(grey: np.ndarray) -> float | None:
    """The paper's one grey level, as in scans and computer drawings; otherwise None."""
    border = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]]).astype(np.int16)
    level = np.bincount(border).argmax()
    if np.mean(np.abs(border - level) <= 2) < 0.8:
        return None
    # A drawing cropped to its own outline, such as a box, has ink all round the border.
    near = (grey >= level - 2) & (grey <= level + 2)
    return float(level) if np.count_nonzero(near) > 0.3 * grey.size else None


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
    reach = max(min(max(grey.shape) // 5, 12), max(grey.shape) // 16, 3)  # Wider than a pen.
    closed = ndimage.grey_closing(np.pad(x, reach, mode="edge"), 2 * reach + 1)
    paper = closed[reach:-reach, reach:-reach]
    # Light multiplies, so dark ink in a shadow counts relative to the paper there.
    contrast = (paper - x) * (1 if light_ink else (paper.max() + 16) / (paper + 16))
    return np.maximum(contrast - np.median(contrast), 0)  # Grain lifts the paper's estimate.


def find_ink(grey: np.ndarray) -> np.ndarray:
    """Ink strength from 0 to 1, whichever of ink and paper is the lighter."""
    level = _paper_is_flat(grey)
    contrast = _against_uneven_paper(grey) if level is None else np.abs(grey - np.float32(level))
    if contrast.max() < _MIN_CONTRAST:
        raise FewshotError("it is blank: no ink stands out from the background")
    return (contrast / contrast.max()).astype(np.float32, copy=False)


def _cropped(ink: np.ndarray, threshold: float) -> tuple[np.ndarray, bool]:
    """The ink in its box, and whether many of the box's rows or columns are empty."""
    rows, columns = (np.flatnonzero(ink.max(axis) > threshold) for axis in (1, 0))
    box = ink[max(rows[0] - 1, 0) : rows[-1] + 2, max(columns[0] - 1, 0) : columns[-1] + 2]
    return box, len(rows) < 0.6 * box.shape[0] or len(columns) < 0.6 * box.shape[1]


def _drawing_among_specks(mask: np.ndarray) -> tuple[slice, ...] | None:
    """The box round the drawing, if small marks lie far outside it. An i keeps its dot."""
    from scipy import ndimage

    marks = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
    starts, stops = np.array([[(s.start, s.stop) for s in mark] for mark in marks]).transpose(
        2, 0, 1
    )
    sizes = (stops - starts).max(1)
    kept = sizes >= _SPECK_SIZE * sizes.max()
    while True:  # A dotted line leads away from the strokes a dot at a time.
        low, high = starts[kept].min(0), stops[kept].max(0)
        gaps = np.maximum(starts - high, low - stops).max(1)
        near = gaps <= _SPECK_DISTANCE * (high - low).max()
        if (near == kept).all():
            return (
                None
                if near.all()
                else tuple(map(slice, np.maximum(low - 1, 0), high + 1, strict=True))
            )
        kept = near


def _stroke_mask(ink: np.ndarray) -> np.ndarray:
    """The ink as a cropped mask, near the working size."""
    # Half of a typical stroke's strength: crossings are darker than a thin line, and set the peak.
    inked = ink[ink > 0.2]
    threshold = np.partition(inked, 3 * len(inked) // 4)[3 * len(inked) // 4] * 0.45
    ink, has_gaps = _cropped(ink, threshold)
    if has_gaps and (box := _drawing_among_specks(ink > threshold)):
        return _stroke_mask(ink[box] / ink[box].max())
    side = max(ink.shape)
    if side < _WORKING_SIDE // 3:
        zoom = _WORKING_SIDE // 2 // side + 1
        size = (zoom * ink.shape[1], zoom * ink.shape[0])
        return np.asarray(Image.fromarray(ink).resize(size, Image.Resampling.BICUBIC)) > threshold
    mask = ink > threshold
    if side < 2 * _WORKING_SIDE:
        return mask
    # Any ink in a block keeps it, so that a hairline survives.
    return np.asarray(Image.fromarray(mask.astype(np.float32)).reduce(side // _WORKING_SIDE)) > 0


def _outline(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The mask with a margin, its edge, and its typical width as a share of its extent."""
    padded = np.zeros((mask.shape[0] + 2, mask.shape[1] + 2), bool)
    padded[1:-1, 1:-1] = mask
    edge = padded.copy()
    edge[1:-1, 1:-1] &= ~(
        padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    )
    return padded, edge, float(2 * mask.sum() / edge.sum() / max(mask.shape))


def centre_lines(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points (2, n) along the strokes, or round a filled shape, and the length each stands for."""
    from skimage.morphology import skeletonize

    mask, edge, pen = _outline(_stroke_mask(find_ink(grey)))
    lines = edge if pen > _SOLID_PEN else skeletonize(mask)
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


def as_strokes(points: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    """Light strokes on black, centred on their mean and scaled by their spread."""
    spread, reach = np.sqrt(points.var() + 1), np.abs(points).max(1, keepdims=True) + 1
    zoom = np.minimum(0.2 * size / spread, 0.5 * size / reach)
    image = _draw(points, lengths, zoom, (size - 1) / 2, size, pen=0.022 * size)
    return (np.tanh(image) * 255).astype(np.uint8)


def as_digit(points: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    """MNIST's style: a thick light pen, in a box of 20/28 of the side, centred on its mass."""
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


def is_pen_drawn(grey: np.ndarray) -> bool:
    """Whether what stands out from the paper is sparse lines of one width. Blank is an error.

    A photographed thing, however thin, is broader in some places than in others.
    """
    from scipy import ndimage
    from skimage.morphology import skeletonize

    ink = find_ink(grey)
    if np.mean(ink > _FAINT) > _MOST_INKED:
        return False
    mask = np.pad(_stroke_mask(ink), 1)
    radii = ndimage.distance_transform_edt(mask)[skeletonize(mask)]
    # The added pixel allows for the rounding of a thin line's width.
    even = radii.max() + 1 < _UNEVEN_PEN * (np.median(radii) + 1)
    return bool(even and 2 * radii.max() - 1 < _THICKEST_PEN * max(mask.shape))


def fills_areas(grey: np.ndarray) -> bool:
    """Whether what stands out from the paper is too widespread, or too broad, to be strokes."""
    try:
        ink = find_ink(grey)
    except FewshotError:
        return False
    if _paper_is_flat(grey) is not None:
        blur = 3 / max(grey.shape)  # It thickens the strokes of a small image.
        return _outline(_cropped(ink, 0.2)[0] > 0.2)[2] > _SOLID_PEN + blur
    faint, strong = np.mean(ink > _FAINT), np.mean(ink > 0.4)
    # Texture leaves faint marks all over, and few strong ones.
    return bool(faint > 0.25 or (faint > 0.12 and strong < 0.38 * faint))
