"""What `known` and `confidence` promise, on galleries of vectors that the rule never met."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import Gallery
from fewshot_jax.evaluation.calibration import Calibration
from fewshot_jax.evaluation.verification import calibration_error
from tests.open_set.test_rule import clusters

EACH = 25
X, LABELS = clusters(300, EACH, noise=0.45)
PLACES = np.arange(len(X)) % EACH


def draw(seed, classes, shots, x=X):
    """A gallery's examples and labels, 100 more of its classes with labels, and 100 strangers."""
    rng = np.random.default_rng(seed)
    enrolled = np.isin(LABELS, rng.permutation(300)[:classes])
    examples = enrolled & (shots > PLACES)
    members = rng.choice(np.flatnonzero(enrolled & (shots <= PLACES)), 100)
    strangers = rng.choice(np.flatnonzero(~enrolled), 100)
    return x[examples], LABELS[examples], x[members], LABELS[members], x[strangers]


def share_known(gallery, queries, rate=0.05):
    return np.mean([each.known for each in gallery.predict(queries, false_accept_rate=rate)])


def shares(classes, shots, x=X, rate=0.05, spoil=lambda labels: labels):
    """The shares of members and of strangers that are known, over 12 galleries."""
    found = []
    for seed in range(12):
        examples, labels, members, _, strangers = draw(seed, classes, shots, x)
        gallery = Gallery.from_embeddings(examples, spoil(labels))
        found.append([share_known(gallery, each, rate) for each in (members, strangers)])
    return np.mean(found, 0)


@pytest.mark.parametrize(
    ("classes", "shots", "least"),
    [(1, 5, 0.4), (2, 5, 0.8), (10, 1, 0.4), (10, 20, 0.9), (100, 1, 0.3), (100, 5, 0.8)],
)
def test_the_rate_holds_while_members_are_known(classes, shots, least):
    members, strangers = shares(classes, shots)
    assert members > least and strangers <= 0.075
    assert shares(classes, shots, rate=0.01)[1] <= 0.02


@pytest.mark.parametrize(("classes", "shots"), [(2, 5), (10, 2), (100, 5)])
def test_confidence_is_the_chance_of_being_right(classes, shots):
    confidences, right = [], []
    for seed in range(20):
        examples, labels, members, truth, strangers = draw(seed, classes, shots)
        answers = Gallery.from_embeddings(examples, labels).predict(np.vstack([members, strangers]))
        confidences += [each.confidence for each in answers]
        right += list(np.append(truth, [-1] * 100) == [each.label for each in answers])
    assert calibration_error(np.array(confidences), np.array(right)) <= 0.06


@pytest.mark.parametrize(("classes", "shots"), [(2, 5), (10, 1), (10, 5)])
def test_vectors_whose_cosines_are_all_high_do_as_well(classes, shots):
    crowded = X + 5 / np.sqrt(X.shape[1])  # Strangers' cosines are now about 0.96.
    members, strangers = shares(classes, shots, crowded)
    assert members > shares(classes, shots)[0] - 0.2 and strangers <= 0.075


@pytest.mark.parametrize("rate", [0.05, 0.01])
def test_more_examples_never_lower_the_share_that_is_known(rate):
    noisy, _ = clusters(300, EACH, noise=0.7)
    known = [shares(5, shots, noisy, rate)[0] for shots in (1, 2, 5, 15)]
    assert min(np.diff(known)) > -0.02 and known[-1] > known[0] + 0.1


def test_a_few_misfiled_examples_do_not_shut_members_out():
    def misfiled(labels):
        return np.where(np.arange(len(labels)) % 17 == 0, np.roll(labels, 30), labels)

    members, strangers = shares(10, 10, spoil=misfiled)
    assert members > 0.8 and strangers <= 0.075


def test_known_is_a_threshold_on_confidence_that_falls_as_the_rate_rises():
    examples, labels, members, _, strangers = draw(0, 10, 2)
    gallery, counts = Gallery.from_embeddings(examples, labels), []
    for rate in (1e-300, 1e-4, 0.01, 0.05, 0.3, 0.9, 1 - 1e-12):
        answers = gallery.predict(np.vstack([members, strangers]), false_accept_rate=rate)
        untied = [each for each in answers if each.runners_up[0][1] < 0.9 * each.confidence]
        known = [each.confidence for each in untied if each.known]
        assert all(each.known or each.confidence < min(known, default=1) for each in untied)
        assert rate > 0.05 or min(known, default=1) >= 0.5
        counts.append(len(known))
    assert counts == sorted(counts) and counts[0] == 0 and counts[-1] == len(untied)


def test_asking_for_more_runners_up_changes_no_confidence():
    examples, labels, members, _, _ = draw(0, 30, 1)
    gallery = Gallery.from_embeddings(examples, labels)
    few, many = (gallery.predict(members[:20], runners_up=count) for count in (0, 99))
    assert_allclose([each.confidence for each in few], [each.confidence for each in many], 1e-5)
    for each in many:
        chances = [each.confidence, *(chance for _, chance in each.runners_up)]
        assert len(chances) == 30 and chances == sorted(chances)[::-1] and sum(chances) <= 1


def test_a_tie_is_never_known():
    x = np.eye(8)
    gallery = Gallery.from_embeddings(x[:4], range(4))
    tied, clear = gallery.predict([x[0] + x[1], x[0] + 0.1 * x[1]], false_accept_rate=0.999)
    assert not tied.known and tied.confidence <= 0.5 and clear.known


@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1, 2], [0, 0, 1]])
def test_the_smallest_galleries_know_their_own_examples_at_any_rate(labels):
    x = np.eye(8)
    gallery = Gallery.from_embeddings(x[: len(labels)], labels)
    answers = gallery.predict(3 * x[: len(labels)], false_accept_rate=1e-9)
    assert [(each.label, each.known) for each in answers] == [(label, True) for label in labels]
    assert min(each.confidence for each in answers) > 0.9 and not gallery.predict(-x[0])[0].known


def test_one_class_of_crowded_vectors_is_cautious_until_it_is_shown_strangers():
    crowded, found = X + 5 / np.sqrt(X.shape[1]), []
    for seed in range(12):
        examples, labels, members, _, strangers = draw(seed, 1, 5, crowded)
        gallery = Gallery.from_embeddings(examples, labels)
        found.append([share_known(gallery, each) for each in (members, strangers[30:])])
        gallery.calibrate(strangers[:30])
        found.append([share_known(gallery, each) for each in (members, strangers[30:])])
    before, after = np.reshape(found, (12, 2, 2)).mean(0)
    assert after[0] > before[0] + 0.2 and max(before[1], after[1]) <= 0.075


def test_calibrating_on_look_alikes_keeps_them_out_also_after_saving():
    examples, labels, members, _, strangers = draw(0, 5, 5)
    look_alikes = 0.6 * members + 0.4 * strangers
    gallery = Gallery.from_embeddings(examples, labels)
    assert share_known(gallery, look_alikes[50:]) > 0.3
    gallery.calibrate(look_alikes[:50], 1000 + np.arange(50) // 2).save("g")
    assert share_known(Gallery.load("g"), look_alikes[50:]) <= 0.16


def test_calibrating_on_a_few_or_on_anything_at_all_does_no_harm():
    found = []
    for seed in range(12):
        examples, labels, members, _, strangers = draw(seed, 10, 3)
        few, their_labels = clusters(5, 2, seed + 1, noise=0.45)
        gallery = Gallery.from_embeddings(examples, labels)
        for given in (None, few, -examples[:10]):
            if given is not None:
                gallery.calibrate(None).calibrate(given, 1000 + their_labels)
            found.append([share_known(gallery, each) for each in (members, strangers)])
    before, after_few, after_unlike = np.reshape(found, (12, 3, 2)).mean(0)
    assert after_few[0] > before[0] - 0.05 and max(after_few[1], after_unlike[1]) <= 0.08


def test_an_encoders_threshold_lies_where_its_two_kinds_of_mistake_are_equal():
    """Others score evenly from 0 to 1, and classmates from 0.6 to 1.6: each errs 20% at 0.8."""
    chances = np.geomspace(1e-4, 1, 200)
    classmates = 0.6 + (np.arange(50) + 0.5) / 50
    found = Calibration(list(chances), list(1 - chances), list(classmates)).threshold
    assert found == pytest.approx(0.8, abs=0.005)
