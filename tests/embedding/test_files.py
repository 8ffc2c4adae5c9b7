"""Stored formats: old files open, and bad ones are named."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import FewshotError, Gallery, load_model
from fewshot_jax._runtime import storage
from fewshot_jax.embedding.model import SHIPPED
from tests import support
from tests.support import ROOT, glyph

FORMAT_1 = ROOT / "tests/formats" / "1"
DRAWINGS = [glyph(label, 3) for label in range(3)]


def test_format_1_models_and_galleries_give_their_recorded_answers():
    expected = support.read_json(FORMAT_1 / "answers.json")
    scores = load_model(FORMAT_1 / "oneshot.safetensors").scores(DRAWINGS, DRAWINGS)
    assert_allclose(scores, expected["scores"], atol=2e-3)
    probabilities = load_model(FORMAT_1 / "classifier.safetensors").predict_proba(DRAWINGS)
    assert_allclose(probabilities, expected["probabilities"], atol=2e-3)
    answers = Gallery.load(FORMAT_1 / "glyphs.gallery").predict(DRAWINGS)
    assert [each.label for each in answers] == ["glyph 0", "glyph 1", "glyph 2"]


def test_a_format_1_gallery_opens_whole_and_gets_the_present_rule():
    header, arrays = storage.load(FORMAT_1 / "glyphs.gallery", "gallery")
    Gallery.load(FORMAT_1 / "glyphs.gallery").save("again")
    old = Gallery.load("again")
    assert old.labels == header["labels"] and np.array_equal(old.images, arrays["images"])
    assert np.array_equal(old.embeddings, arrays["embeddings"])
    fresh = Gallery(old.model)
    for label in range(3):
        fresh.add(f"glyph {label}", [glyph(label)])
    confidences = [[each.confidence for each in g.predict(DRAWINGS)] for g in (old, fresh)]
    assert_allclose(*confidences, atol=1e-2)


def test_a_format_1_checkpoint_resumes(fewshot):
    shutil.copytree(FORMAT_1 / "run", "run")
    flags = "--layers 2x3p --size 16 --hidden 0 --features 4 --steps 3 --loss hscore --no-report"
    done = fewshot("train-mcr --dataset digits --out run --resume", flags)
    assert done.status == 0 and "from step 2" in done.err


@pytest.mark.parametrize(
    ("name", "flags"),
    [("koch", "--recipe koch --initializer he --learning-rate 0.1"), ("siamese", "")],
)
def test_format_1_one_shot_runs_resume_to_the_same_model(fewshot, glyphs, name, flags):
    shutil.copytree(FORMAT_1 / name, "run")
    config = support.read_json("run/config.json") | {"dataset": str(glyphs.resolve())}
    storage.write_json(Path("run/config.json"), config)
    small = "--layers 2x3p --size 8 --features 4 --batch-size 8 --framing pixels --no-report"
    done = fewshot(
        "train-siamese --steps 4 --validate-every 2 --out run --resume --dataset",
        glyphs,
        small,
        flags,
    )
    assert done.status == 0 and "from step 2" in done.err
    expected = support.read_json(FORMAT_1 / "resumed.json")[name]
    assert_allclose(load_model("run").scores(DRAWINGS, DRAWINGS), expected, atol=5e-3)


def test_a_calibrated_format_1_gallery_with_a_learned_head_opens_whole():
    header, _ = storage.load(FORMAT_1 / "calibrated.gallery", "gallery")
    gallery = Gallery.load(FORMAT_1 / "calibrated.gallery")
    assert gallery.labels == header["labels"] and gallery.model.head == "l2"
    assert gallery.model.calibration.tail_scores == header["model"]["calibration"]["tail_scores"]
    expected = support.read_json(FORMAT_1 / "resumed.json")["koch"]
    assert_allclose(gallery.model.scores(DRAWINGS, DRAWINGS), expected, atol=1e-4)
    assert all(0 <= each.confidence < 1 for each in gallery.predict(DRAWINGS))


def test_a_saved_model_opens_whole():
    load_model().save("copy")
    for name in ("inputs", "calibration", "class_names", "training"):
        assert getattr(load_model("copy"), name) == getattr(load_model(), name)
    assert load_model("copy").fingerprint == load_model().fingerprint
    assert SHIPPED.stat().st_size <= 5_000_000


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-100], "is damaged"),
        (lambda content: b"", "is damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (
            lambda content: content.replace(b'"format_version":"1"', b'"format_version":"9"'),
            "Upgrade",
        ),
    ],
)
def test_bad_files_are_named(spoil, message):
    for name, load in (("oneshot.safetensors", load_model), ("glyphs.gallery", Gallery.load)):
        Path(name).write_bytes(spoil((FORMAT_1 / name).read_bytes()))
        with pytest.raises(FewshotError, match=f"{name}.*{message}"):
            load(name)


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    Path("file").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError):
        storage.write_atomically(Path("file"), b"new")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_an_export_runs_without_this_package(fewshot):
    assert fewshot("export --out encoder.jax").status == 0
    np.save("in.npy", load_model().prepare(DRAWINGS))
    support.python(
        "import sys, jax, numpy as np; sys.modules['fewshot_jax'] = sys.modules['flax'] = None\n"
        "encoder = jax.export.deserialize(bytearray(open('encoder.jax', 'rb').read()))\n"
        "np.save('out.npy', encoder.call(np.load('in.npy')))"
    )
    assert_allclose(np.load("out.npy"), load_model().embed(DRAWINGS), atol=1e-4)
