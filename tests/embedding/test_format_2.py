"""Files that the release of format 2 wrote open whole, and give the answers that it recorded."""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import FewshotError, Gallery, load_model, train
from fewshot_jax._runtime import storage
from tests.embedding.test_photos import photo, real_weights
from tests.support import ROOT, glyph, read_json
from tests.training.test_train import Flat, Stock, X, Y, squares

FILES = ROOT / "tests/formats/2"
RECORDED = read_json(FILES / "answers.json")
DRAWINGS = [glyph(label, 3) for label in (0, 1, 2, 20)]
PHOTOS = [photo(label, 9) for label in (0, 1, 2, 20)]
ROWS = np.stack([glyph(c, h, side=64, pen=8).reduce(8) for c in range(4) for h in range(6)]) / 255
SMALL = "--layers 4x3p 4x3p --size 16 --features 12 --hidden 0 --batch-size 24"
TUNED = "--recipe finetune --backbone tests/dinov2-tiny --precision float32 --blocks 1"


@pytest.fixture(autouse=True)
def _with_the_tiny_backbone(monkeypatch):
    monkeypatch.setenv("FEWSHOT_MODELS", str(FILES / "backbones"))


def assert_as_recorded(model, name, tolerance):
    images = PHOTOS if name in ("finetuned", "frozen", "adapted") else DRAWINGS
    expected, embeddings = RECORDED[name], model.embed(images)
    assert_allclose(embeddings[:, :8], expected["embeddings"], atol=tolerance)
    if "scores" in expected:
        assert_allclose(model.scores(images, images), expected["scores"], atol=tolerance)
    else:
        assert_allclose(model.predict_proba(images), expected["probabilities"], atol=tolerance)


@pytest.mark.parametrize("name", ["hscore", "logloss", "finetuned", "frozen", "oneshot", "adapted"])
def test_a_commands_model_answers_as_before_also_when_saved_again(name):
    load_model(FILES / f"{name}.safetensors").save("again")
    for path in (FILES / f"{name}.safetensors", "again"):
        assert_as_recorded(model := load_model(path), name, 2e-3)
        if name in ("hscore", "logloss"):
            assert model.known(model.embed(DRAWINGS)).tolist() == RECORDED[name]["known"]


@pytest.mark.parametrize(("name", "module"), [("mlp", None), ("own", Flat())])
def test_a_model_from_train_embeds_as_before(name, module):
    load_model(FILES / f"{name}.safetensors", module).save("again")
    for path in (FILES / f"{name}.safetensors", "again"):
        found = load_model(path, module).embed(ROWS[::6])
        assert_allclose(found, RECORDED[name]["embeddings"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "queries", "module"),
    [
        ("drawings", DRAWINGS, None),
        ("photographs", PHOTOS, None),
        pytest.param("dinov2", PHOTOS, None, marks=real_weights),
        ("vectors", np.eye(8), None),
        ("mlp", ROWS[5::6], None),
        ("own", ROWS[5::6], Flat()),
    ],
)
def test_a_gallery_opens_whole_and_names_queries_as_before(name, queries, module):
    path, expected = FILES / f"{name}.gallery", RECORDED[f"{name}.gallery"]
    Gallery.load(path, module=module).save("again")
    before, after = (storage.load(each, "gallery")[1] for each in (path, Path("again")))
    for key in before:
        if key.startswith(("examples/", "calibration/")):
            assert np.array_equal(before[key], after[key])
    gallery = Gallery.load("again", module=module, precision="float32")
    assert (list(gallery.labels), list(gallery.names)) == (expected["labels"], expected["names"])
    # Its confidences come from today's rule, which is fitted again to the same examples.
    labels = [label for label, _, _ in expected["answers"]]
    assert [each.label for each in gallery.predict(queries)] == labels


def test_a_gallery_with_an_example_in_two_classes_opens_whole():
    gallery = Gallery.load(FILES / "tangled.gallery")
    assert len(gallery.labels) == 27 and gallery.predict(np.eye(8)[1])[0].label == 1


@pytest.mark.parametrize(
    ("run", "command", "name"),
    [
        ("mcr-run", f"train-mcr --no-center {SMALL}", "hscore"),
        ("siamese-run", f"train-siamese {SMALL}", "oneshot"),
        ("finetune-run", f"train-mcr --loss hscore --batch-size 8 {TUNED}", "finetuned"),
    ],
)
def test_a_commands_run_resumes_to_the_same_model(fewshot, glyphs, run, command, name):
    dataset = glyphs
    if name == "finetuned":
        photos = [np.asarray(photo(label, hand)) for label in range(6) for hand in range(5)]
        labels = [f"thing {row // 5}" for row in range(30)]
        np.savez(dataset := Path("photos.npz"), images=photos, labels=labels)
    shutil.copytree(FILES / run, "run")
    config = read_json("run/config.json") | {"dataset": str(dataset.resolve())}
    storage.write_json(Path("run/config.json"), config)
    done = fewshot(command, "--steps 30 --no-report --out run --resume --dataset", dataset)
    assert done.status == 0 and "from step 20" in done.err
    assert_as_recorded(load_model("run"), name, 0.03)


def test_a_run_of_train_resumes_and_still_refuses_another_call():
    def call(rate):
        options = {"steps": 40, "batch_size": 8, "optimizer": optax.adam(rate), "out": "run"}
        return train(Stock(0.2), squares, X, Y, validate=lambda _: 0, validate_every=10, **options)

    shutil.copytree(FILES / "train-run", "run")
    with pytest.raises(FewshotError, match="Cannot resume"):
        call(0.1)
    # Adam turns rounding into steps for a bias before batch norm, so other devices drift a little.
    assert_allclose(call(0.05).embed(X[:4]), RECORDED["train-run"]["embeddings"], atol=0.15)
