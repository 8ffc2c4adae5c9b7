"""A gallery's metric, its prior, and the crops that it is fitted to."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax.open_set.crops import Crops
from fewshot_jax.open_set.metric import Prior, Whitened, whitened

WIDTHS = {"class_token": 6, "colours": 2}


def prior(spread=()):
    """Colours count a tenth among unlike classes, and tenfold among alike ones."""
    log_weights = np.log([[1, 0.1, 1, 1, 1, 0.1], [1, 0.1, 1, 1, 1, 10]])
    rows = np.float32(spread).reshape(-1, 8)
    return Prior(WIDTHS, np.array([0.1, 0.5]), log_weights, np.zeros(8, np.float32), rows)


def best_class(x, query, prior):
    x, classes = np.float32(x), np.arange(len(x))
    fitted = whitened(x, classes, classes, prior=prior)
    return fitted.similarities(np.float32([query]), x, fitted.lengths(x)).argmax()


def test_similarities_are_cosines_under_the_explicit_inner_product():
    rng = np.random.default_rng(0)
    (centre, scales), directions = rng.uniform(0.5, 2, (2, 8)), rng.normal(0, 0.1, (8, 3))
    x, queries = rng.normal(size=(2, 5, 8))
    root = np.linalg.cholesky(np.eye(8) - directions @ directions.T)
    a, b = ((each - centre) * scales @ root for each in (queries, x))
    expected = a @ b.T / np.outer(*np.linalg.norm([a, b], axis=2))
    fitted = Whitened(centre, scales, directions)
    assert_allclose(fitted.similarities(queries, x, fitted.lengths(x)), expected)


@pytest.mark.parametrize(("shared", "expected"), [(0, 0), (2, 1)])
def test_colours_decide_only_among_classes_that_look_alike(shared, expected):
    x = [[1, 0, shared, 0, 0, 0, 1, 0], [0, 1, shared, 0, 0, 0, 0, 1]]
    shaped_as_first_coloured_as_second = [0.7, 0.3, shared, 0, 0, 0, 0, 1]
    assert best_class(x, shaped_as_first_coloured_as_second, prior()) == expected


def test_a_direction_in_which_other_sets_classmates_differ_counts_for_less():
    x, query = [[1, 0, 1, 0, 0, 0, 0, 0], [0, 1, -1, 0, 0, 0, 0, 0]], [1, 0, -0.7, 0, 0, 0, 0, 0]
    assert best_class(x, query, prior()) == 1
    assert best_class(x, query, prior(np.eye(8)[[2] * 100])) == 0


def test_a_crop_that_is_another_class_is_dropped():
    left, right, cropped = np.float32([[1, 0, 0], [0.8, 0.6, 0], [0.8, 0, 0.6]])
    parts = np.float16([[right, cropped], [left, 0 * left]])
    crops = Crops.of(np.stack([left, right]), parts, np.arange(2))
    assert crops.kept.tolist() == [[False, True], [False, False]]
    first, second = crops.merged()
    assert first[1] == 0 < first[2] < cropped[2]
    assert_allclose(second, right)


def test_twins_get_no_crops():
    whole = np.float32([[1, 0, 0], [0.995, 0.0999, 0]])
    assert not Crops.of(whole, np.float16([[[0.8, 0, 0.6]]] * 2), np.arange(2)).kept.any()
