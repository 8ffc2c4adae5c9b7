"""`MCRClassifier` beside logistic regression, and as a scikit-learn estimator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.datasets import load_digits, load_iris, load_wine, make_blobs, make_circles
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, recall_score, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from fewshot_jax import MCRClassifier, mcr
from tests.mcr.test_mcr import classes


def in_a_row():
    """Least squares never predicts the inner ones of these classes."""
    rng, y = np.random.default_rng(0), np.arange(3000) % 6
    return (rng.normal(size=(3000, 2)) + np.c_[3 * y, y % 2]) * [1e-3, 1e3], y


@pytest.mark.parametrize(
    ("load", "mixed", "sizes"),
    [
        (lambda: load_digits(return_X_y=True), False, (1, 2, 5, 7, 20, 100)),
        (lambda: load_iris(return_X_y=True), False, (1, 5, 20)),
        (lambda: load_wine(return_X_y=True), True, (1, 2, 5, 20)),
        (in_a_row, True, (2, 20, 300)),
        (lambda: make_blobs(2000, 40, centers=8, cluster_std=5, random_state=1), False, (5, 100)),
        (lambda: make_blobs(3000, 30, centers=200, cluster_std=3, random_state=1), False, (10,)),
    ],
)
def test_the_default_keeps_up_with_logistic_regression(load, mixed, sizes):
    (x, y), peer = load(), LogisticRegression(max_iter=1000)
    models = MCRClassifier(), make_pipeline(StandardScaler(), peer) if mixed else peer
    rng = np.random.default_rng(0)
    for size in sizes:
        scores = []
        for _ in range(8 if size * len(set(y)) <= 300 else 1):
            train = np.ravel([rng.permutation(np.flatnonzero(y == c))[:size] for c in set(y)])
            test = np.setdiff1d(np.arange(len(y)), train)
            for model in models:
                chances = model.fit(x[train], y[train]).predict_proba(x[test])
                scores.append([model.score(x[test], y[test]), log_loss(y[test], chances)])
        (accuracy, loss), (their_accuracy, their_loss) = np.reshape(scores, (-1, 2, 2)).mean(0)
        assert accuracy > their_accuracy - 0.02, size
        assert loss < 1.1 * their_loss, size


def test_predictions_use_only_the_components_kept():
    f, labels = classes()
    fitted = MCRClassifier(1).fit(f, labels)
    direction = (fitted.transform(np.eye(5)) - fitted.transform(np.zeros((1, 5))))[:, 0]
    along = np.outer(f @ direction, direction) / (direction @ direction)
    assert_allclose(fitted.predict_proba(along), fitted.predict_proba(f), atol=1e-9)


def rare_class():
    """The true log-odds of the class of 2% are 2 x₀ − 2 + log(0.02 / 0.98)."""
    rng = np.random.default_rng(0)
    y = rng.random(10_000) < 0.02
    return rng.normal(size=(10_000, 5)) + np.outer(y, [2, 0, 0, 0, 0]), y


def test_a_rare_class_gets_its_true_chances():
    x, y = rare_class()
    fitted = MCRClassifier().fit(x, y)
    chances = fitted.predict_proba(x)[:, 1]
    assert np.abs(chances - expit(2 * x[:, 0] - 2 + np.log(0.02 / 0.98))).mean() < 0.003
    assert_allclose(expit(fitted.decision_function(x)), chances)


@pytest.mark.parametrize("shrinkage", ["auto", 0, 1, "ledoit-wolf"])
def test_chances_are_never_zero_and_do_not_tie(shrinkage):
    x, y = rare_class()
    fitted = MCRClassifier(shrinkage=shrinkage).fit(x, y)
    chances = fitted.predict_proba(x)[:, 1]
    assert len(np.unique(chances)) == len(x)
    assert roc_auc_score(y, chances) > roc_auc_score(y, x[:, 0]) - 0.01
    assert fitted.predict_proba(1e6 * x).min() > 0


def test_a_given_shrinkage_predicts_as_the_closed_form():
    x, y = load_digits(return_X_y=True)
    fitted = MCRClassifier(shrinkage=0.4).fit(x[::2], y[::2])
    posterior = mcr.posterior(x, mcr.best_g(x[::2], y[::2], shrinkage=0.4))
    assert_array_equal(fitted.predict(x), posterior.argmax(1))
    assert log_loss(y[1::2], fitted.predict_proba(x[1::2])) < 0.3


def test_class_weights_move_the_odds():
    x, y = rare_class()
    balanced = MCRClassifier(class_weight="balanced").fit(x, y)
    assert recall_score(y, balanced.predict(x)) == pytest.approx(0.84, abs=0.05)
    plain, tenfold = (MCRClassifier(class_weight=w).fit(x, y) for w in (None, {True: 10}))
    shift = tenfold.decision_function(x) - plain.decision_function(x)
    assert shift.mean() == pytest.approx(np.log(10), abs=0.2)


@pytest.mark.parametrize("shrinkage", ["auto", 0.1])
def test_a_weight_of_two_is_a_repeated_row(shrinkage):
    (f, labels), counts = classes(), np.arange(60) % 4
    model = MCRClassifier(shrinkage=shrinkage, class_weight="balanced")
    weighted = model.fit(f, labels, counts).predict_proba(f), model.correlations_
    model.fit(f.repeat(counts, 0), labels.repeat(counts))
    assert_allclose(model.predict_proba(f), weighted[0], atol=1e-6)
    assert_allclose(model.correlations_, weighted[1], atol=1e-6)


def test_the_rows_of_a_subject_are_left_out_together():
    rng, subjects = np.random.default_rng(0), np.arange(400) // 5
    x, y = rng.normal(size=(80, 50))[subjects] + rng.normal(0, 0.1, (400, 50)), subjects % 2
    assert MCRClassifier().fit(x, y).correlations_[0] > 0.6
    assert MCRClassifier().fit(x, y, groups=subjects).correlations_[0] < 0.25
    x[:, 0] += 6 * y
    assert MCRClassifier().fit(x, y, groups=subjects).correlations_[0] > 0.75


@pytest.mark.parametrize(
    "setting",
    [
        {"n_components": 0},
        {"shrinkage": "oas"},
        {"shrinkage": None},
        {"class_weight": {0: -1}},
        {"hidden_layer_sizes": (8, 0.5)},
        {"max_steps": 0},
        {"learning_rate": 0},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        MCRClassifier(**setting).fit(*classes())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("options", [{}, {"hidden_layer_sizes": (16,), "max_steps": 60}])
def test_the_estimator_passes_scikit_learns_checks(options):
    assert any(check["status"] == "passed" for check in check_estimator(MCRClassifier(**options)))


def test_string_labels_in_a_pipeline_and_a_grid_search():
    iris = load_iris()
    x, y = iris.data[30:], iris.target_names[iris.target[30:]]
    grid = {"mcrclassifier__n_components": [1, 2], "mcrclassifier__shrinkage": [0.0, "auto"]}
    search = GridSearchCV(make_pipeline(StandardScaler(), MCRClassifier()), grid).fit(x, y)
    assert search.best_score_ > 0.8 and set(search.predict(x)) == set(iris.target_names)


def test_a_learned_f_solves_what_a_linear_one_cannot():
    x, y = make_circles(300, noise=0.05, factor=0.5, random_state=0)
    assert MCRClassifier().fit(x[:200], y[:200]).score(x[200:], y[200:]) < 0.7
    assert MCRClassifier(hidden_layer_sizes=32).fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.97


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("seed", range(4))
def test_one_example_each_of_many_classes_is_fitted_to_the_end(seed):
    """The ridge allows no certainty, and a fit that has converged leaves no class behind."""
    x = np.random.default_rng(seed).normal(size=(50, 192)) / np.arange(1, 193)
    own = MCRClassifier().fit(x, np.arange(50)).predict_proba(x).diagonal()
    assert own.min() > 0.9 and own.max() < 0.999
