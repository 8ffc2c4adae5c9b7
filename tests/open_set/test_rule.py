"""The rule, on galleries of plain vectors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from fewshot_jax import FewshotError, Gallery
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.evaluation import verification
from fewshot_jax.open_set import class_scores, measuring, metric
from fewshot_jax.open_set.rule import Encoder, Rule


def clusters(classes, each, seed=0, width=32, noise=0.6):
    """Unit vectors whose noise is strong along a few directions."""
    rng, labels = np.random.default_rng(seed), np.arange(classes * each) // each
    spread = noise * np.where(np.arange(width) < 3, 3, 1)
    x = rng.normal(size=(classes, width))[labels] + spread * rng.normal(size=(len(labels), width))
    return np.float32(x / np.linalg.norm(x, axis=1, keepdims=True)), labels


def test_the_metric_is_the_cosine_under_a_ridged_inverse_covariance():
    x, labels = clusters(6, 5, width=8)
    means = x.reshape(6, 5, 8).mean(1).astype(float)
    spread = x - means[labels] + 0.3**0.5 * (means - means.mean(0))[labels]
    strength = 6 / 8 * 30 / 40
    scatter = spread.T @ spread
    root = np.linalg.cholesky(
        np.linalg.inv(scatter + 1.5 / strength * np.trace(scatter) / 8 * np.eye(8))
    )
    z = (x - strength * means.mean(0)) @ root
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    found = metric.whitened(x, labels, np.arange(30))
    assert_allclose(found.similarities(x, x, found.lengths(x)), z @ z.T, atol=1e-4)


def test_class_scores_and_leaving_out_against_a_direct_solve():
    x, _ = clusters(3, 4)
    labels = np.array([2, 0, 0, 1, 2, 0, 2, 2, 2, 0, 0, 0])
    layout, plain = class_scores.Layout(labels), metric.whitened(x, labels, np.arange(0))
    solved = class_scores.solve(plain, x, layout)
    found = class_scores.class_scores(x @ x.T, layout, solved, np.arange(12))
    for row, label in np.ndindex(12, 3):
        others = np.float64(x[(labels == label) & (np.arange(12) != row)])
        if not (n := len(others)):
            assert found[row, label] == -np.inf
            continue
        k = np.exp(others @ x[row] - 1)
        share = k @ np.linalg.solve(np.exp(others @ others.T - 1) + 0.5 * np.eye(n), k)
        expected = 1 + np.log(share * (1.5 + (n - 1) * solved.typical) / n) / 2
        assert found[row, label] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("with_prior", [False, True])
@pytest.mark.parametrize(("enrolled", "shots"), [(2, 5), (10, 1), (10, 20), (100, 1), (100, 5)])
def test_the_rate_holds_and_confidence_is_true(enrolled, shots, with_prior):
    x, labels = clusters(200, 25, noise=0.4)
    data, (others, their_labels) = Dataset.named(x, labels), clusters(100, 5, 1, noise=0.4)
    prior = verification.calibrate(
        lambda a, b: a @ b.mT, others, Dataset.named(others, their_labels)
    )
    trials = measuring.draw(data, [np.arange(200)], enrolled, shots, 8 if enrolled > 10 else 25, 0)
    five, one = measuring.measure(x, Encoder(prior if with_prior else None), trials, [0.05, 0.01])
    assert five["false_accept_rate"] <= 0.08 and one["false_accept_rate"] <= 0.02
    assert five["true_accept_rate"] > (0.8 if shots > 1 else 0.3)
    if with_prior or shots > 1:
        assert five["calibration_error"] <= 0.06


@pytest.mark.parametrize("case", ["five", "one beside fifty", "two looks", "three hundred"])
def test_no_simple_rule_is_more_accurate(case):
    x, labels = clusters(20, 350, noise=1.0)
    place = np.arange(len(x)) % 350
    counts = {"one beside fifty": np.where(labels % 2, 1, 50), "three hundred": 300}
    chosen, labels = place < counts.get(case, 5), labels % (10 if case == "two looks" else 20)
    examples, own, queries, truth = x[chosen], labels[chosen], x[place >= 300], labels[place >= 300]
    means = np.array([examples[own == label].mean(0) for label in np.unique(own)])
    simple = [
        own[(queries @ examples.T).argmax(1)],
        (queries @ means.T / np.linalg.norm(means, axis=1)).argmax(1),
        LogisticRegression(C=100, max_iter=500).fit(examples, own).predict(queries),
    ]
    ours = [each.label for each in Gallery.from_embeddings(examples, own).predict(queries)]
    assert np.mean(ours == truth) >= max(np.mean(each == truth) for each in simple) - 0.01


def test_a_query_is_answered_alone_and_alike_after_saving():
    x, labels = clusters(6, 6)
    gallery = Gallery.from_embeddings(x[::2] * 50, labels[::2])
    together = gallery.predict(x[1::2])
    gallery.save("g")
    for query, expected in zip(x[1::2], together, strict=True):
        [alone] = Gallery.load("g").predict(query)
        assert (alone.label, alone.known, alone.nearest) == (*expected[:3:2], expected.nearest)
        assert alone.confidence == pytest.approx(expected.confidence, abs=1e-4)
        assert labels[::2][alone.nearest[0]] == alone.label
    assert gallery.predict(x[4])[0].nearest[0] == 2 and gallery.predict([]) == []


def test_a_tie_is_not_known():
    x, labels = clusters(30, 4, noise=0.1)
    gallery = Gallery.from_embeddings(x, labels).add("twin", x[:4])
    tied, clear = gallery.predict(x[[0, 4]], false_accept_rate=0.5)
    assert not tied.known and tied.confidence <= 0.5 and clear.known


@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1, 2]])
def test_too_few_vectors_to_tell(labels):
    x = np.eye(4)[: len(labels)]
    with pytest.warns(UserWarning, match="too few examples"):
        answers = Gallery.from_embeddings(x, labels).predict(x)
    assert [(each.label, each.known) for each in answers] == [(label, False) for label in labels]


def test_the_smallest_calibration_does_no_harm():
    x, labels = clusters(300, 8, noise=0.4)
    first, rates = np.arange(len(x)) % 8, []
    for start in range(0, 200, 25):
        enrolled, extra = (labels - start) // 20 == 0, ((labels - start) // 5 == 4) & (first < 2)
        gallery = Gallery.from_embeddings(x[enrolled & (first < 3)], labels[enrolled & (first < 3)])
        groups = x[enrolled & (first >= 3)], x[labels >= 200]
        for _ in range(2):
            rates.append([np.mean([each.known for each in gallery.predict(g)]) for g in groups])
            gallery.calibrate(x[extra], labels[extra])
    before, after = np.mean(rates[::2], 0), np.mean(rates[1::2], 0)
    assert after[0] > before[0] - 0.02 and after[1] < 0.08


def test_adding_in_a_loop_fits_once(monkeypatch):
    fits, fit = [], Rule.fit
    monkeypatch.setattr(Rule, "fit", lambda *given: fits.append(1) or fit(*given))
    x, labels = clusters(20, 3)
    gallery = Gallery.from_embeddings(x[:3], labels[:3])
    for label in range(20):
        gallery.add(label, x[labels == label])
    gallery.save("g")
    assert Gallery.load("g").predict(x[-1])[0].label == 19
    assert gallery.classes == dict.fromkeys(range(20), 3) and len(fits) == 1


def test_audit_finds_planted_labels_copies_and_thin_classes():
    x, labels = clusters(40, 10, noise=0.4)
    planted = np.random.default_rng(0).choice(400, 20, replace=False)
    truth, labels[planted] = labels.copy(), (labels[planted] + 7) % 40
    gallery = Gallery.from_embeddings(x, labels).add(labels[5], x[5] + 1e-3).add("thin", -x[0])
    audit = gallery.audit()
    first = audit.suspects[:20]
    assert sum(each.row in planted and each.looks_like == truth[each.row] for each in first) >= 18
    assert audit.tested == 401 and 0.92 < audit.accuracy <= 381 / 401
    assert [each.rows for each in audit.duplicates] == [(5, 400)]
    assert audit.needs_examples[0] == ("thin", 1, None)
    assert np.diff(audit.confused[0].classes) in (7, 33)
    assert len(gallery.remove(first[0].name).labels) == 401


@pytest.mark.parametrize(
    ("vectors", "labels", "message"),
    [
        (np.eye(3), [0, 1], "3 examples, and labels of shape"),
        (np.eye(3), [0.5, 1, 2], "a name or a whole number"),
        (np.diag([1, 0, 1]), "abc", "Vector 1 is all zeros"),
        (np.diag([1, 1, np.nan]), [0, 1, 2], "Vector 2 holds NaN"),
        (np.ones((3, 2, 2)), [0, 1, 2], "have shape"),
        ([[1, 2], [3]], [0, 1], "one NumPy array"),
        (["a.png", "b.png"], [0, 1], "real numbers"),
    ],
)
def test_bad_vectors_are_named(vectors, labels, message):
    with pytest.raises(FewshotError, match=message):
        Gallery.from_embeddings(vectors, labels)


def test_a_gallery_of_vectors_refuses_other_widths_and_images(fewshot):
    gallery = Gallery.from_embeddings(*clusters(3, 3))
    with pytest.raises(FewshotError, match=r"\(1, 5\), not \(n, 32\)"):
        gallery.predict(np.ones(5))
    gallery.save("g")
    assert "holds vectors" in fewshot("predict g a.png").err
    assert fewshot("remove g 1").status == 0 and Gallery.load("g").classes == {0: 3, 2: 3}
