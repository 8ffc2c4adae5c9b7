"""Which recipe the flags and the data choose, as the docs describe it."""

import pytest

from fewshot_jax import FewshotError, recipes
from fewshot_jax.data.sources import Source


def data(kind="photo", side=200, count=1000, classes=10, unlabelled=""):
    return Source("d", kind, side, 3, count, classes, ("train",), None, unlabelled=unlabelled)


@pytest.mark.parametrize(
    ("command", "flags", "source", "expected"),
    [
        ("train-mcr", {}, data(), "frozen"),
        ("train-mcr", {"loss": "hscore", "precision": "fastest"}, data(), "frozen"),
        ("train-mcr", {}, data("ink"), "fast"),
        ("train-mcr", {"blocks": 1}, data("ink"), "frozen"),
        ("train-mcr", {}, data(side=19), "fast"),
        ("train-mcr", {}, data(side=64, count=5000), "frozen"),
        ("train-mcr", {}, data(side=64, count=5001), "fast"),
        ("train-mcr", {"steps": 5}, data(), "fast"),
        ("train-mcr", {"layers": ("4x3",)}, data(), "fast"),
        ("train-siamese", {"steps": 5}, data(), "adapt"),
        ("train-siamese", {"loss": "prototypical"}, data(), "fast"),
        ("train-siamese", {}, data(unlabelled="no folders"), "adapt"),
        ("train-siamese", {}, data("ink", unlabelled="no folders"), "unlabelled"),
        ("train-siamese", {"unlabelled": True}, data(), "unlabelled"),
    ],
)
def test_the_default_recipe(command, flags, source, expected):
    assert recipes.default_name(command, flags, source) == expected


def test_a_flag_overrides_what_the_data_would_choose():
    source = data(classes=100)
    usual = recipes.resolve("train-mcr", "fast", {}, source).flat()
    assert (usual["size"], usual["features"], usual["framing"]) == (48, 128, "pixels")
    flags = {"size": 28, "features": 16, "channels": 3}  # The first two are the recipe's own.
    assert recipes.resolve("train-mcr", "fast", flags, source).flat() == usual | flags


def test_a_backbone_without_labels_trains_on_the_hscore():
    assert recipes.resolve("train-siamese", None, {}, data(unlabelled="why")).loss == "hscore"


def test_a_run_of_format_1_resumes_without_a_backbone():
    recipe = recipes.resolve("train-mcr", None, {}, data(), None, {"features": 4, "hidden": 0})
    assert recipe.architecture.features == 4


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("adapt", {"layers": ("4x3",)}, "adapt takes no --layers"),
        ("adapt", {"loss": "pair"}, "--loss supcon, hscore, not pair"),
        ("fast", {"blocks": 1}, "fast takes no --blocks"),
    ],
)
def test_a_flag_of_another_recipe_is_refused(name, flags, message):
    with pytest.raises(FewshotError, match=message):
        recipes.resolve("train-siamese", name, flags, data())
