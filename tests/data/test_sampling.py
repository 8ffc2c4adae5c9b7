"""Samplers, augmentation, splits and trials."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from fewshot_jax import FewshotError
from fewshot_jax.data import noise, samplers, splits
from fewshot_jax.data.augment import all_orientations, augment
from fewshot_jax.data.composites import with_composites
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.settings import Augmentation, Preprocessing
from fewshot_jax.data.sources import open_source
from fewshot_jax.evaluation import trials, verification
from tests import support

LABELS = np.random.default_rng(0).permutation(np.arange(60) // 5)
DATA = replace(
    Dataset.named(np.zeros((60, 4, 4, 1), np.uint8), LABELS), alphabets=("A",) * 7 + ("B",) * 5
)


def test_an_epoch_counts_each_of_103_examples_once():
    data = Dataset.named(np.zeros(103), np.arange(103) % 7)
    batches = [samplers.epochs(data, 32, 0)(step) for step in range(8)]
    first, second = (
        np.concatenate([b.rows[b.weights] for b in part]) for part in (batches[:4], batches[4:])
    )
    assert sorted(first) == sorted(second) == list(range(103)) != list(first) != list(second)


def test_distinct_draws_are_uniform():
    counts = Counter(map(tuple, samplers.distinct(np.random.default_rng(0), np.full(12_000, 4), 2)))
    assert len(counts) == 12 and all(900 < count < 1100 for count in counts.values())


def test_pairs_are_balanced_and_cover_every_same_class_pair():
    sample, seen = samplers.pairs(DATA, 16, None, None, 1, 0), set()
    for step in range(30):
        a, b = sample(step).rows.reshape(2, 8)
        assert_array_equal(LABELS[a] == LABELS[b], [True] * 4 + [False] * 4)
        seen |= {frozenset(pair) for pair in zip(a[:4], b[:4], strict=True)}
    assert len(seen) == 12 * 10 and all(len(pair) == 2 for pair in seen)


def test_fixed_copies_repeat_and_include_the_original():
    sample = samplers.pairs(DATA, 8, 4, 8, 1, 0)
    first, second = (
        Counter(
            x for step in steps for x in zip(sample(step).rows, sample(step).seeds, strict=True)
        )
        for steps in (range(9), range(9, 18))
    )
    assert first == second and sum(n for (_, seed), n in first.items() if seed == 0) == 8


def test_class_batches_hold_distinct_classmates_of_one_alphabet():
    for step in range(20):
        batch = samplers.classes(DATA, 12, 3, 8, 1, 0)(step)
        assert len(set(batch.rows)) == 12 and len(set(batch.orientations)) == 1
        assert_array_equal(
            batch.labels, np.tile(LABELS[batch.rows[:4]] * 8 + batch.orientations[:4], 3)
        )
        assert len({DATA.alphabets[label] for label in LABELS[batch.rows]}) == 1


def test_small_classes_are_left_out_and_counted_once(caplog):
    labels = np.repeat(np.arange(5), [1, 4, 2, 3, 5])
    data = replace(Dataset.named(labels, labels), alphabets=tuple("ABBCC"))
    for alphabets in (0, 1):
        caplog.clear()
        sample = samplers.classes(data, 6, 3, 1, alphabets, 0)
        rows = np.concatenate([sample(step).rows for step in range(40)])
        assert set(rows) == set(np.flatnonzero(np.isin(labels, [1, 3, 4])))
        [warning] = caplog.messages
        assert "2 of 5 classes" in warning
    with pytest.raises(FewshotError, match=r"4 of 5 classes.*needs two"):
        samplers.classes(data, 10, 5, 1, 0, 0)


def test_a_repeated_class_uses_all_its_rows_before_any_twice():
    labels = np.repeat([0, 1, 2], [9, 30, 4])
    sample = samplers.classes(Dataset.named(labels, labels), 27, 3, 1, 0, 0)
    for batch in map(sample, range(20)):
        assert_array_equal(labels[batch.rows], batch.labels)
        assert np.bincount(labels[np.unique(batch.rows)]).tolist() == [9, 9, 4]
        assert all(len(set(place)) == 3 for place in batch.rows.reshape(3, -1).T)


def test_short_classes_and_alphabets_are_named():
    with pytest.raises(FewshotError, match="such as 0, have too few examples for --examples 6"):
        samplers.classes(DATA, 12, 6, 1, 0, 0)
    with pytest.raises(FewshotError, match="Alphabet B has 5 classes, 2 short of 7-way"):
        trials.draw(DATA, "within-alphabet", 7, 1, 10, 0)
    with pytest.raises(FewshotError, match="Class 0 has 5 images, 1 short"):
        trials.draw(DATA, "unstructured", 2, 5, 10, 0)


def test_trials_follow_their_protocol():
    support_rows, queries = trials.draw(DATA, "within-alphabet", 4, 2, 1001, 0)
    assert queries.size >= 1001
    assert (LABELS[support_rows] == LABELS[queries][..., None]).all()
    assert (support_rows != queries[..., None]).all()
    assert all(len(set(row)) == 4 and len(set(row < 7)) == 1 for row in LABELS[queries])
    assert any(
        len(set(row < 7)) == 2
        for row in LABELS[trials.draw(DATA, "unstructured", 4, 1, 99, 0).queries]
    )


def test_one_seed_gives_the_same_trials_in_another_process():
    code = (
        "from tests.data.test_sampling import *; print(trials.draw(DATA, 'within-alphabet', 4, 1, "
        "9, 5).queries)"
    )
    expected = trials.draw(DATA, "within-alphabet", 4, 1, 9, 5).queries
    assert support.python(code, PYTHONHASHSEED="123") == f"{expected}\n"


def dot(queries, support):
    return queries @ support.mT


def test_constant_scores_get_chance_perfect_ones_everything_and_nan_an_error():
    episodes = trials.draw(DATA, "unstructured", 5, 1, 100, 0)
    assert trials.outcome(dot, np.ones((60, 3)), episodes).summary["mean"] == pytest.approx(1 / 5)
    assert trials.outcome(dot, np.eye(12)[LABELS], episodes).summary["mean"] == 1
    with pytest.raises(FewshotError, match="NaN"):
        trials.outcome(dot, np.full((60, 3), np.nan), episodes)


def test_the_interval_counts_episodes_not_trials():
    scores = np.stack([np.eye(20), np.roll(np.eye(20), 1, 0)] * 50)
    rows = np.arange(4000).reshape(100, 20, 2)
    found = trials.accuracy(trials.Episodes(rows[..., 1:], rows[..., 0]), scores)
    assert_allclose(found, (0.5, 1.984 * 0.5 / np.sqrt(99), 2000), rtol=1e-3)


@pytest.mark.parametrize(("classes", "each", "ways"), [(5, 2, 5), (10, 20, 10), (40, 5, 20)])
def test_intervals_cover_other_draws_of_the_classes_and_images(classes, each, ways):
    labels, found = np.arange(classes * each) // each, []
    for seed in range(80):
        rng = np.random.default_rng(seed)
        noise = rng.uniform(0.4, 1.2, classes)[labels, None] * rng.normal(size=(len(labels), 12))
        x = rng.normal(size=(classes, 12))[labels] + noise
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        episodes = trials.draw(Dataset.named(x, labels), "unstructured", ways, 1, 3000, seed)
        found.append(trials.accuracy(*trials.outcome(dot, x, episodes)))
    means, intervals, _ = np.transpose(found)
    assert np.mean(abs(means - means.mean()) <= intervals) >= 0.9
    assert intervals.mean() < 2 * 1.96 * means.std()


def test_ten_images_give_wide_intervals_however_many_trials_use_them():
    labels = np.arange(10) // 2
    x, data = np.eye(5)[labels], Dataset.named(np.zeros(10), labels)
    pairs = verification.verification(
        dot, x, data, verification.calibrate(dot, x, data), "unstructured", 10_000, 0
    )
    wilson = stats.binomtest(10, 10).proportion_ci(method="wilson").low
    for found in (
        trials.outcome(dot, x, trials.draw(data, "unstructured", 5, 1, 10_000, 0)).summary,
        trials.proportion(np.ones(10, bool))._asdict(),
        pairs["accuracy"],
    ):
        assert found["mean"] - found["interval"] == pytest.approx(wilson, abs=1e-4)


def test_roc_and_calibration_error_against_closed_forms():
    noise = np.random.default_rng(0).normal(size=(2, 50_000))
    curve = verification.roc(noise[0] + 2, noise[1])
    assert_allclose([curve["auroc"], curve["equal_error_rate"]], [0.9214, 0.1587], atol=4e-3)
    error = verification.calibration_error(
        np.array([0.9, 0.9, 0.3, 0.3]), np.array([True, False, False, False])
    )
    assert error == pytest.approx((0.4 + 0.3) / 2)


def test_splits_share_nothing(glyphs):
    source, style = open_source(glyphs), Preprocessing(48)
    train, held_out, *_ = splits.by_class(source, style, False)
    assert len(train.class_names) == 10 and not set(train.class_names) & set(held_out.class_names)
    train, held_out, *_ = splits.by_image(source, style, 0, False)
    assert list(train.counts) == [8] * 12 and list(held_out.counts) == [2] * 12
    assert not {x.tobytes() for x in train.images} & {x.tobytes() for x in held_out.images}


def test_a_composite_is_one_character_on_one_side_and_another_on_the_other():
    shades = np.uint8(20 * LABELS)[:, None, None, None] * np.ones((1, 16, 16, 1), np.uint8)
    data = with_composites(replace(DATA, images=shades), 2, 0)
    assert list(data.counts) == [5] * 36 and data.alphabets == DATA.alphabets * 3
    for image, label in zip(data.images[60:], data.labels[60:], strict=True):
        ends = {image.min(), image.max()}
        assert len(ends) == 2 and 20 * (label % 12) in ends and all(end % 20 == 0 for end in ends)


IMAGES = np.random.default_rng(0).integers(0, 256, (8, 9, 9, 3), np.uint8)


def test_orientations_are_the_eight_symmetries_and_inactive_rows_keep_still():
    same = np.repeat(IMAGES[:1], 8, 0)
    turned = augment(Augmentation(30, elastic=0.2), same, np.zeros(8, int), np.arange(8))
    expected = {np.rot90(x, k).tobytes() for x in (same[0], same[0, ::-1]) for k in range(4)}
    assert {np.uint8(np.round(255 * x)).tobytes() for x in turned} == expected
    assert {np.asarray(x).tobytes() for x in all_orientations(IMAGES[:1])[0]} == expected


def test_noise_from_neighbouring_seeds_is_uniform_and_independent():
    seeds = np.arange(1, 501)
    draws, other = (np.float64(noise.uniform(seeds, stream, 400)) for stream in (1, 2))
    assert draws.min() >= 0 and draws.max() < 1
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.01
    for a, b in ((draws, other), (draws[1:], draws[:-1]), (draws[:, 1:], draws[:, :-1])):
        cells = np.histogram2d(a.ravel(), b.ravel(), 16, [(0, 1)] * 2)[0]
        assert stats.chisquare(cells.ravel()).pvalue > 0.01
    assert np.array_equal(noise.uniform(seeds[7:8], 1, 400), draws[7:8])


def test_a_shift_moves_a_dot_within_its_limit():
    dots = np.zeros((8, 21, 21, 1), np.uint8)
    dots[:, 10, 10] = 255
    moved = np.asarray(augment(Augmentation(shift=0.1), dots, np.arange(1, 9), None))
    assert_allclose(moved.sum((1, 2, 3)), 1, atol=1e-5)
    assert 1 < np.abs(moved.sum((2, 3)) @ np.arange(21) - 10).max() <= 2.1
