"""ONNX files, run where nothing but ONNX Runtime, NumPy and Pillow can be imported."""

import json
import pickle
import re
import sys
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import fewshot_jax.embedding
from fewshot_jax import FewshotError, Gallery, load_model, train
from tests import support
from tests.embedding.test_photos import photo
from tests.support import ROOT, glyph

FORMATS = ROOT / "tests/formats"
ALONE = """
import sys

class Only:
    def find_spec(name, *_):
        if name.partition(".")[0] not in {"onnxruntime", "numpy", "PIL", *sys.stdlib_module_names}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Only)
"""
RUN = """
import pathlib, pickle, onnxruntime
session = onnxruntime.InferenceSession("x.onnx")
names = [each.name for each in session.get_outputs()]
file = pathlib.Path("arrays")
found = [dict(zip(names, session.run(None, feed))) for feed in pickle.loads(file.read_bytes())]
file.write_bytes(pickle.dumps((found, session.get_modelmeta().custom_metadata_map)))
"""


@pytest.fixture(autouse=True)
def _with_the_tiny_backbone(monkeypatch):
    monkeypatch.setenv("FEWSHOT_MODELS", str(FORMATS / "2/backbones"))


def run(*batches):
    """The outputs of x.onnx for all these batches together, and its metadata."""
    feeds = [each if isinstance(each, dict) else {"inputs": each} for each in batches]
    Path("arrays").write_bytes(pickle.dumps(feeds))
    support.python(ALONE + RUN)
    found, about = pickle.loads(Path("arrays").read_bytes())
    return {key: np.concatenate([each[key] for each in found]) for key in found[0]}, about


def assert_answers(expected, *batches, tolerance=2e-3):
    found, about = run(*batches)
    names = json.loads(about["names"])
    assert [names[number] for number in found["label"]] == [each.label for each in expected]
    assert found["known"].tolist() == [each.known for each in expected]
    assert_allclose(found["confidence"], [each.confidence for each in expected], atol=tolerance)
    assert set(found["known"]) == {True, False}


def test_the_manuals_program_names_a_photograph_and_so_does_the_file_unresized(fewshot):
    gallery = Gallery("tests/dinov2-tiny", precision="float32")
    for number, name in enumerate(("猫", "قطة", 'Ünï "code" 🐈')):
        gallery.add(name, [photo(number, hand) for hand in range(3)])
    gallery.save("g")
    assert "196 × 196" in fewshot("export g --out things.onnx").err
    exif = Image.Exif()
    exif[0x0112] = 6  # A phone's upright picture is stored on its side.
    photo(1, 1).rotate(90, expand=True).save("new.jpg", quality=95, exif=exif)
    program = re.search("```python\n(.*?)```", (ROOT / "docs/exporting.md").read_text(), re.S)[1]
    assert support.python(ALONE + program, PYTHONUTF8="1") == "قطة True\n"
    Path("things.onnx").rename("x.onnx")
    sizes = (160, 120), (90, 300), (196, 196), (400, 100), (31, 40)
    images = [photo(label, 0, size) for label, size in enumerate(sizes)]
    expected = gallery.predict(images)
    assert_answers(expected, np.stack([image.resize((196, 196)) for image in images]))
    assert_answers(expected, *(np.asarray(image)[None] for image in images), tolerance=0.03)


def test_a_gallery_of_format_2_crops_photographs_and_pads_logos():
    gallery = Gallery.load(FORMATS / "2/photographs.gallery", precision="float32")
    gallery.export_answers("x.onnx", false_accept_rate=0.02)
    logo = Image.new("RGB", (160, 120), "teal")
    logo.paste(photo(1).resize((80, 80)), (20, 16))
    images = [photo(0), logo, photo(2, 9), photo(20), photo(1, 9, (120, 200))]
    expected = gallery.predict(images, false_accept_rate=0.02)
    assert_answers(expected, np.stack(images[:4]), np.asarray(images[4])[None], tolerance=0.03)


def test_a_gallery_of_format_1_takes_prepared_drawings():
    gallery = Gallery.load(FORMATS / "1/glyphs.gallery")
    gallery.export_answers("x.onnx")
    drawings = [glyph(label, hand) for label in (0, 1, 2, 20, 21) for hand in (0, 3)]
    assert_answers(gallery.predict(drawings), gallery.model.prepare(drawings))


def test_a_classifier_gives_its_probabilities_and_known():
    model = load_model(FORMATS / "2/hscore.safetensors")
    model.export_answers("x.onnx")
    drawings = [glyph(label, 3) for label in (0, 1, 2, 20, 21, 22)]
    found, _ = run(model.prepare(drawings))
    assert_allclose(found["scores"], model.predict_proba(drawings), atol=1e-3)
    assert found["known"].tolist() == model.known(model.embed(drawings)).tolist()
    assert json.loads(bytes(found["names"])) == list(model.class_names)


def test_a_gallery_of_vectors_keeps_its_numbered_classes():
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(6, 16)), np.repeat([0, 1, 2, 3], [300, 4, 4, 1])
    vectors = centres[labels] + rng.normal(0, 0.2, (len(labels), 16))
    gallery = Gallery.from_embeddings(vectors, 7 * labels)
    gallery.export_answers("x.onnx")
    queries = np.float32(3 * centres + rng.normal(0, 0.5, (6, 16)))
    assert_answers(gallery.predict(queries), queries[:1], queries[1:])


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, inputs, train=False):
        x = nn.max_pool(nn.Conv(2, (3, 3))(inputs["image"]), (3, 3), (2, 2), "SAME")
        x = nn.Dropout(0.1, deterministic=not train)(x.reshape(x.shape[0], -1))
        return nn.Dense(3)(x) + nn.RNN(nn.GRUCell(3))(inputs["series"])[:, -1]


def test_a_model_from_train_takes_named_arrays_and_is_checked_before_it_replaces_a_file(
    monkeypatch,
):
    rng = np.random.default_rng(0)
    shapes = {"image": (8, 6, 7, 1), "series": (8, 4, 2)}
    rows = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    model = train(Pooled(), lambda features: (features**2).mean(), rows, steps=1)
    model.export("x.onnx")
    found, _ = run({f"inputs_{name}": x for name, x in rows.items()})
    assert_allclose(found["embeddings"], model.embed(rows), atol=1e-5)

    before, pool = Path("x.onnx").read_bytes(), fewshot_jax.embedding.onnx_file._max_pooled
    monkeypatch.setattr(
        "fewshot_jax.embedding.onnx_file._max_pooled", lambda x, **options: -pool(x, **options)
    )
    with pytest.raises(FewshotError, match="outputs differ from JAX's"):
        model.export("x.onnx")
    assert Path("x.onnx").read_bytes() == before


def test_no_other_file_is_replaced():
    import onnx

    theirs = onnx.helper.make_model(onnx.helper.make_graph([], "theirs", [], []))
    stored = (FORMATS / "2/vectors.gallery").read_bytes()
    for content in (b"notes", stored, theirs.SerializeToString()):
        Path("x.onnx").write_bytes(content)
        with pytest.raises(FewshotError, match="exists and is not a"):
            Gallery.load(FORMATS / "2/vectors.gallery").export_answers("x.onnx")
        assert Path("x.onnx").read_bytes() == content


def test_without_the_extra_the_message_says_what_to_install(fewshot, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    monkeypatch.delitem(sys.modules, "fewshot_jax.embedding.onnx_file", raising=False)
    monkeypatch.delattr(fewshot_jax.embedding, "onnx_file", raising=False)
    done = fewshot("export", FORMATS / "2/vectors.gallery", "--out x.onnx")
    assert done.status == 1 and "pip install '.[onnx]'" in done.err
    assert not Path("x.onnx").exists()
