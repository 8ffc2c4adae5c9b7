"""The rule, on galleries of plain vectors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from fewshot_jax import FewshotError, Gallery
from fewshot_jax.open_set import class_scores, metric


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
    scorer = class_scores.Scorer.under(plain, x, layout)
    found, solved = scorer.class_scores(x @ x.T, np.arange(12)), scorer.solved
    for row, label in np.ndindex(12, 3):
        others = np.float64(x[(labels == label) & (np.arange(12) != row)])
        if not (n := len(others)):
            assert found[row, label] == -np.inf
            continue
        k = np.exp(others @ x[row] - 1)
        share = k @ np.linalg.solve(np.exp(others @ others.T - 1) + 0.5 * np.eye(n), k)
        expected = 1 + np.log(share * (1.5 + (n - 1) * solved.typical) / n) / 2
        assert found[row, label] == pytest.approx(expected, abs=1e-4)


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
        LogisticRegression(alpha=0.01, max_iter=500).fit(examples, own).predict(queries),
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
