"""What `train-mcr` makes of data other than ten balanced classes: width, confidence, `known`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from fewshot_jax import FewshotError, load_model, recipes
from fewshot_jax.data.sources import open_source
from fewshot_jax.evaluation.calibration import fit_sharpness, tempered
from fewshot_jax.evaluation.verification import calibration_error
from fewshot_jax.recipes import job
from fewshot_jax.training.settings import RunOptions
from tests.embedding.test_files import FORMAT_1
from tests.support import TINY, glyph, read_json


def drawings(labels, hands):
    return np.array([glyph(label, hand, side=48, pen=2) for label in labels for hand in hands])


@pytest.mark.parametrize(("classes", "width"), [(2, 16), (10, 16), (100, 128), (50_000, 512)])
def test_the_width_follows_the_number_of_classes(glyphs, classes, width):
    source = replace(open_source(glyphs), classes=classes)
    spec = recipes.adapted(recipes.MCR["fast"], source).architecture
    assert spec.features == width <= spec.hidden
    assert recipes.adapted(recipes.MCR["paper"], source) == recipes.MCR["paper"]


@pytest.mark.parametrize("scale", [1e-3, 50])
def test_sharpness_recovers_true_probabilities_and_never_reaches_one(scale):
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(4000, 20))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    sharpness = fit_sharpness(scale * logits, labels)
    assert_allclose(tempered(scale * logits, sharpness), softmax(logits, 1), atol=0.04)
    assert tempered(np.array([[1e9, 0]]), sharpness).max() < 0.9995


def test_both_models_are_calibrated_and_turn_strangers_away(fewshot, glyphs):
    flags = "--steps 200 --hidden 32 --learning-rate 1e-2 --no-report --out run"
    assert "cpu device" in fewshot("train-mcr --dataset", glyphs, TINY, flags).err
    members, strangers = drawings(range(12), range(10, 30)), drawings(range(12, 212), [1])
    noise = np.random.default_rng(1).integers(0, 256, (20, 48, 48), np.uint8)
    for name in ("model", "logloss"):
        model = load_model(f"run/{name}.safetensors")
        features, others = model.embed(members), model.embed(strangers)
        probabilities = model.probabilities(features)
        assert_array_equal(probabilities.argmax(1), model.class_scores(features).argmax(1))
        right = probabilities.argmax(1) == np.array(
            [model.class_names.index(f"glyph {label}") for label in range(12)]
        ).repeat(20)
        assert calibration_error(probabilities.max(1), right) <= 0.05
        assert model.known(features).mean() > 0.7
        assert model.known(others).mean() <= 0.08 and model.known(others, 0.01).mean() <= 0.02
        assert not model.known(model.embed(noise)).any()
        assert not model.known(model.embed_prepared(np.zeros((1, 16, 16, 1), np.uint8))).any()
        rule = model.calibration.rule
        rule = rule._replace(centres=rule.centres[[0] * 12])
        tied = replace(model, calibration=model.calibration._replace(rule=rule))
        assert not tied.known(features, 0.99).any()
    with pytest.raises(FewshotError, match="between 0 and 1"):
        model.known(features, 0)

    glyph(3, side=48, pen=2).save("member.png")
    ask = "predict run member.png --format json --false-accept-rate"
    assert [json.loads(fewshot(ask, rate).out)["known"] for rate in (0.2, 1e-6)] == [True, False]


def test_two_images_a_class_are_enough(fewshot):
    np.savez("four.npz", images=drawings(range(2), [1, 2]), labels=[0, 0, 1, 1])
    done = fewshot("train-mcr --dataset four.npz --loss hscore --steps 40 --out run", TINY)
    assert done.status == 0 and "collapsed" not in done.err
    assert list(load_model("run").predict(drawings(range(2), [3]))) == [0, 1]


@pytest.mark.parametrize("told_apart", [True, False])
def test_unbalanced_classes_are_no_collapse_but_one_answer_for_all_is(fewshot, told_apart):
    """Always naming the largest class is right on 88% of the images, and has learned nothing."""
    labels = np.repeat([0, 1, 2], [150, 10, 10])
    images = np.random.default_rng(0).integers(0, 20, (170, 16, 16), np.uint8)
    images[:, 4:12, 4:12] += (100 * told_apart * labels[:, None, None]).astype(np.uint8)
    np.savez("d.npz", images=images, labels=labels)
    done = fewshot("train-mcr --dataset d.npz --loss hscore --steps 40 --no-report --out run", TINY)
    assert read_json("run/results.json")["models"]["hscore"]["accuracy"]["mean"] > 0.8
    assert ("collapsed" in done.err) != told_apart


def test_the_test_images_change_nothing_in_the_model(fewshot, glyphs):
    """Calibration takes a tenth of the training images instead."""
    images, labels = np.load(glyphs).values()
    for name, hand in (("a", 20), ("b", 21)):
        test = {"x_test": drawings(range(12), [hand]), "y_test": labels[::10]}
        np.savez(name, x_train=images, y_train=labels, **test)
        flags = f"--dataset {name}.npz --out {name} --loss hscore --steps 40 --no-report"
        assert "108 of 120 training images" in fewshot("train-mcr", flags, TINY).err
    a, b = load_model("a"), load_model("b")
    features = a.embed(drawings(range(24), [30]))
    assert_array_equal(a.probabilities(features), b.probabilities(features))
    assert_array_equal(a.known(features, 0.2), b.known(features, 0.2))


def test_the_papers_recipe_trains_on_every_mnist_image():
    digits = open_source("digits")

    def read(split, style):
        return digits.read("train", style).take(np.arange(300) + 300 * (split == "test"))

    source = replace(digits, name="mnist", splits=("train", "test"), read=read)
    recipe = recipes.MCR["paper"].updated(layers=("2x3p",), size=8, steps=1, loss="hscore")
    results = job.run(recipe, source, RunOptions(report=False))
    assert results["data"].startswith("300 training images")


@pytest.mark.parametrize("stream", ["", "--stream"])
def test_resume_notices_other_pixels(fewshot, glyphs, stream):
    arrays = dict(np.load(glyphs))
    command = ("train-mcr --dataset d.npz --loss hscore --steps 1 --no-report --resume", TINY)
    np.savez("d.npz", **arrays)
    assert fewshot(*command).status == fewshot(*command, stream).status == 0
    np.savez("d.npz", **arrays | {"images": arrays["images"][:, ::-1]})
    done = fewshot(*command, stream)
    assert done.status == 1 and "Cannot resume" in done.err and "pixel" in done.err


def test_a_format_1_run_keeps_its_width_where_the_default_has_changed(fewshot):
    shutil.copytree(FORMAT_1 / "run", "run")
    flags = "--layers 2x3p --size 16 --steps 3 --loss hscore --no-report"
    command = ("train-mcr --dataset digits --out run --resume", flags)
    assert "--features was 4, and is 5" in fewshot(*command, "--features 5").err
    assert "from step 2" in fewshot(*command).err
    assert (
        load_model("run").network.architecture.features == read_json("run/config.json")["features"]
    )


def test_a_format_1_classifier_keeps_its_rule_when_saved_again():
    old = load_model(FORMAT_1 / "classifier.safetensors")
    old.save("copy")
    features = old.embed(drawings(range(12), [1]))
    expected = old.probabilities(features).max(1) >= old.calibration.known_threshold
    assert_array_equal(load_model("copy").known(features), expected)
    with pytest.raises(FewshotError, match="Train it again"):
        old.known(features, 0.01)


def test_an_export_is_not_named_as_another_format(fewshot):
    done = fewshot("export --out x.tflite")
    assert done.status == 1 and "x.jax" in done.err and not Path("x.tflite").exists()
