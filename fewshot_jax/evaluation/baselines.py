"""One-shot baselines that learn nothing. Both compare images flattened to rows of uint8."""

import numpy as np


def pixel_distance(queries: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Minus the squared Euclidean distance, up to a constant for each query."""
    # Black and white become 0 and 1, whose sums are exact: ties stay ties.
    a, b = queries / np.float32(255), support / np.float32(255)
    return 2 * a @ b.mT - np.einsum("emk,emk->em", b, b)[:, None]


def modified_hausdorff(queries: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Minus Dubuisson and Jain's distance between the centred dark pixels of square images."""
    from scipy.spatial.distance import cdist

    def points(flat: np.ndarray) -> np.ndarray:
        side = round(len(flat) ** 0.5)
        ink = np.argwhere(flat.reshape(side, side) < 128)
        return ink - ink.mean(0)

    def distance(a: np.ndarray, b: np.ndarray) -> float:
        squared = cdist(a, b, "sqeuclidean")
        return max(np.sqrt(squared.min(axis)).mean() for axis in (0, 1))

    def episode(rows: np.ndarray, columns: np.ndarray) -> list[list[float]]:
        candidates = [points(image) for image in columns]
        return [[-distance(query, each) for each in candidates] for query in map(points, rows)]

    return np.array([episode(*pair) for pair in zip(queries, support, strict=True)])
