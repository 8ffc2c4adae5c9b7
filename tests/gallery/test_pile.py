import numpy as np
import pytest

from fewshot_jax import FewshotError, Pile
from fewshot_jax.gallery import pile as module
from fewshot_jax.gallery import spreading
from tests.support import glyph


def clusters(sizes, width=48, noise=0.6):
    rng, kinds = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    centres = rng.normal(size=(len(sizes), width))
    return centres[kinds] + noise * rng.normal(size=(len(kinds), width)), kinds


def verdicts(pile):
    return [answer.label if answer.known else None for answer in pile.predict()]


def test_a_few_suggestions_find_and_sort_uneven_kinds():
    x, kinds = clusters([80, 40, 20, 8, 4])
    rows = (pile := Pile.from_embeddings(x)).suggest(10)
    assert set(kinds[rows]) == {0, 1, 2, 3, 4}
    answers = pile.label(rows, kinds[rows]).predict()
    assert [answer.label for answer in answers] == kinds.tolist()
    for answer in answers:
        labels = [answer.label, *(label for label, _ in answer.runners_up)]
        assert kinds[answer.nearest].tolist() == labels and set(answer.nearest) <= set(rows)
        assert answer.confidence + sum(chance for _, chance in answer.runners_up) < 1 + 1e-6


def test_the_unlabelled_rows_correct_a_nearer_example_of_another_class():
    x, kinds = clusters([40] * 6, noise=1.5)
    rows, units = np.arange(0, 240, 40), x / np.linalg.norm(x, axis=1, keepdims=True)
    answers = Pile.from_embeddings(x).label(rows, range(6)).predict()
    nearest = (units @ units[rows].T).argmax(1)
    assert np.mean(nearest == kinds) < 0.9
    assert np.mean([answer.label for answer in answers] == kinds) > 0.98


def test_a_kind_without_an_example_is_set_aside_and_suggested_next():
    x, kinds = clusters([60, 30, 30, 6])
    pile = Pile.from_embeddings(x).label([0, 60, 90], ["a", "b", "c"])
    assert verdicts(pile) == [["a", "b", "c", None][kind] for kind in kinds]
    assert kinds[pile.suggest(1)] == [3]
    assert kinds[Pile.from_embeddings(x).suggest(1, asked=[0, 90, 120])] == [1]


def test_one_class_is_picked_out_and_none_is_a_label():
    x, kinds = clusters([20, 20, 20, 20])
    wanted = ["a" if kind == 0 else None for kind in kinds]
    assert verdicts(pile := Pile.from_embeddings(x).label([0], ["a"])) == wanted
    assert verdicts(pile.label([20, 40], [None, "Unknown"])) == wanted and pile.classes == ["a"]


def test_copies_are_suggested_once_and_share_their_label():
    x, kinds = clusters([3, 3])
    pile = Pile.from_embeddings(x.repeat(10, 0))
    assert sorted(pile.suggest(30)) == [0, 10, 20, 30, 40, 50]
    assert verdicts(pile.label([5, 59], [3, 4])) == (3 + kinds).repeat(10).tolist()
    assert sorted(pile.suggest(30)) == [10, 20, 30, 40]
    assert pile.label([10], ["3"]).classes == [3, 4]


def test_a_large_pile_is_sorted_in_parts_with_some_of_each_class(monkeypatch):
    monkeypatch.setattr(spreading, "MAX_PART", 50)
    monkeypatch.setattr(spreading, "MAX_EXAMPLES", 6)
    x, kinds = clusters([100, 60, 40])
    pile, rows = Pile.from_embeddings(x), [*range(20), 100, 199]
    assert verdicts(pile.label(rows, kinds[rows])) == kinds.tolist()
    assert sorted(pile.suggest(200)) == sorted(set(range(200)) - set(rows))


def test_bad_requests_name_their_cause(monkeypatch):
    pile = Pile.from_embeddings(np.eye(4))
    monkeypatch.setattr(module, "MAX_ROWS", 5)
    for call, cause in [
        (pile.predict, "named classes"),
        (lambda: pile.suggest(-1), "suggestions"),
        (lambda: pile.label([4], ["a"]), "from 0 to 3"),
        (lambda: pile.label([True], ["a"]), "not True"),
        (lambda: pile.label([0, 1], "ab"), "as many names"),
        (lambda: pile.label([0, 1], ["a", ""]), "needs a name"),
        (lambda: Pile.from_embeddings(np.eye(6)), "at most 5"),
        (lambda: Pile.from_embeddings([]), "empty"),
        (lambda: Pile.from_embeddings([[1, np.nan]]), "NaN"),
        (lambda: Pile([b"junk"]), "No image"),
    ]:
        with pytest.raises(FewshotError, match=cause):
            call()
    assert pile.classes == []


def test_images_in_memory_keep_their_rows_past_a_bad_one():
    pile = Pile([b"junk", *(glyph(kind, hand) for kind in (1, 2) for hand in range(4))])
    assert verdicts(pile.label([1, 5], ["a", "b"])) == [None, *"aaaabbbb"]
    assert "Image 0" in pile.predict()[0].reason and 0 not in pile.suggest(9)
