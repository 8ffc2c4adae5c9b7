import numpy as np
import pytest
from scipy.stats import norm

from fewshot_jax import FewshotError, episodic, evaluate

RNG = np.random.default_rng(0)
LABELS = np.arange(600) // 20


def test_two_way_accuracy_against_its_closed_form():
    # Along a short arc, the query's own example is nearer if (q − a)² < (q − b)².
    angles = 0.01 * (np.repeat([0, 2], 5000) + RNG.normal(size=10_000))
    x = np.c_[np.cos(angles), np.sin(angles)] * RNG.uniform(1, 9, (10_000, 1))
    first, second = norm.cdf(2 / 2**0.5), norm.cdf(2 / 6**0.5)
    result = evaluate(x, np.repeat(["a", "b"], 5000), ways=2, episodes=20_000)
    assert result.accuracy == pytest.approx(first * second + (1 - first) * (1 - second), abs=0.01)


def test_ties_share_the_credit_and_a_seed_repeats():
    assert evaluate(np.ones((600, 3)), LABELS).accuracy == pytest.approx(1 / 20)
    x = np.eye(30)[LABELS] + RNG.normal(0, 0.4, (600, 30))
    one, again, other = (evaluate(x, LABELS, seed=seed) for seed in (0, 0, 1))
    assert one.accuracy == again.accuracy != other.accuracy and 0 < one.interval < 0.1
    assert evaluate(x, LABELS, shots=5).accuracy > one.accuracy + 0.1


def test_no_query_has_its_own_copy_as_an_example():
    rng = np.random.default_rng(1)
    x, labels = rng.normal(size=(150, 32)), np.arange(150) // 5
    result = evaluate(np.tile(x, (3, 1)), np.tile(labels, 3), ways=5)
    assert result.accuracy == evaluate(x, labels, ways=5).accuracy == pytest.approx(0.2, abs=0.04)
    mixed = rng.permutation(450) % 150
    support, queries = evaluate(x[mixed], labels[mixed], shots=4).episodes
    assert (labels[mixed][support] == labels[mixed][queries][..., None]).all()
    assert (mixed[support] != mixed[queries][..., None]).all()
    with pytest.raises(FewshotError, match="1 different rows, 1 short"):
        evaluate(x[LABELS], LABELS)


def test_groups_keep_an_episode_among_look_alikes():
    x, groups = np.eye(3)[LABELS // 10], LABELS // 10
    assert evaluate(x, LABELS, ways=5).accuracy > 0.4
    assert evaluate(x, LABELS, ways=5, groups=groups).accuracy == pytest.approx(1 / 5)
    assert evaluate(np.eye(30)[LABELS], LABELS % 10, ways=5, groups=groups).accuracy == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS[:5]}, r"\(600, 2\), `labels` \(5,\)"),
        ({"groups": [0, 1]}, r"`groups` \(2,\)"),
        ({"embeddings": np.full((600, 2), np.nan)}, "NaN"),
        ({"ways": 31}, "30 classes, 1 short"),
        ({"shots": 20}, "20 images, 1 short"),
        ({"ways": 1}, "`ways` must be"),
        ({"episodes": 10**9}, "at most"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(FewshotError, match=message):
        evaluate(**{"embeddings": np.ones((600, 2)), "labels": LABELS} | options)


def test_a_head_sees_the_embeddings_as_they_are_in_each_episode():
    x = np.eye(30)[LABELS] * RNG.uniform(1, 3, (600, 1)) + RNG.normal(0, 0.6, (600, 30))
    result = evaluate(x, LABELS, ways=5, shots=3, queries=4, episodes=50, head=episodic.prototypes)
    support, queries = result.episodes
    distances = np.linalg.norm(x[queries][:, :, None] - x[support].mean(2)[:, None], axis=3)
    right = np.take_along_axis(LABELS[support[..., 0]], distances.argmin(2), 1) == LABELS[queries]
    assert queries.shape == (50, 20) and result.accuracy == pytest.approx(right.mean())
    assert result.episode_interval == pytest.approx(
        2.01 * right.mean(1).std(ddof=1) / 50**0.5, 1e-3
    )
    assert result.episode_interval <= result.interval


def test_uneven_queries_and_classes_too_small_for_them(caplog):
    labels = np.r_[LABELS, [30] * 8]
    x = RNG.normal(size=(608, 4))
    result = evaluate(x, labels, ways=5, shots=2, queries=7, imbalance=2, episodes=300)
    support, queries = result.episodes
    assert result.left_out == 1 and "1 classes are left out" in caplog.text
    assert all(len({*s.ravel(), *q}) == 45 for s, q in zip(support, queries, strict=True))
    counts = (labels[queries][..., None] == labels[support[:, None, :, 0]]).sum(1)
    assert (counts.sum(1) == 35).all() and counts.max() == 18 and counts.min() == 0
    # A Dirichlet-multinomial's deviation here is 4.8, a little less where classes run out.
    assert 4.2 < counts.std() < 4.9 and result.accuracy == pytest.approx(0.2, abs=0.03)
