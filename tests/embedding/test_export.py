"""Exported galleries and classifiers against the library's own answers."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import Gallery, load_model
from tests import support
from tests.support import ROOT, TINY, glyph, glyph_folder

WITH_JAX_ALONE = """
import pickle, sys
for name in ("fewshot_jax", "flax", "optax", "chex", "PIL"):
    sys.modules[name] = None
import jax, numpy as np
program = jax.export.deserialize(bytearray(open("out.jax", "rb").read()))
pickle.dump(jax.device_get(program.call(np.load("in.npy"))), open("found", "wb"))
"""


def test_a_gallery_of_drawings_answers_with_jax_alone(fewshot):
    glyph_folder("examples", range(4), range(3))
    glyph_folder("examples", [4])
    fewshot("enroll examples --out g")
    files = sorted(glyph_folder("new", range(8), [0, 7]).glob("*/*"))
    assert fewshot("export g --out out.jax --false-accept-rate 0.01").status == 0
    np.save("in.npy", load_model().prepare(files))
    support.python(WITH_JAX_ALONE)
    found = pickle.loads(Path("found").read_bytes())
    lines = fewshot("predict g new --format json --false-accept-rate 0.01").out
    support.assert_same_answers(found, lines, 2e-3)
    assert found["known"][:10].sum() >= 8 and not found["known"][10:].any()


@pytest.mark.parametrize("flags", ["--loss hscore", "--loss logloss --framing pixels"])
def test_a_classifier_exports_its_answers(fewshot, glyphs, flags):
    fewshot("train-mcr --no-report --out run --steps 60 --dataset", glyphs, TINY, flags)
    images = [glyph(label, 20, side=48, pen=2) for label in range(8, 16)]
    for number, image in enumerate(images):
        image.save(f"{number}.png")
    assert fewshot("export run --out out.jax").status == 0
    given = np.stack(images)[..., None] if "pixels" in flags else load_model("run").prepare(images)
    lines = fewshot("predict run --format json", *map("{}.png".format, range(8))).out
    support.assert_same_answers(support.exported("out.jax")(given), lines, 0.05)


def test_format_1_files_and_pair_heads_export_too(fewshot, glyphs):
    small = "--size 16 --layers 8x3p --features 32 --initializer he --steps 20 --head l1"
    fewshot("train-siamese --recipe koch --no-report --out run --dataset", glyphs, small)
    fewshot("enroll", glyph_folder("examples", range(3), range(2)), "--model run --out g")
    files = sorted(glyph_folder("new", range(4), [5]).glob("*/*"))
    old = ROOT / "tests/formats/1/classifier.safetensors"
    for source, model in ((Path("g"), "run"), (old, old)):
        assert fewshot("export", source, f"--out {source.stem}.jax").status == 0
        found = support.exported(f"{source.stem}.jax")(load_model(model).prepare(files))
        support.assert_same_answers(
            found, fewshot("predict", source, "new --format json").out, 2e-3
        )


def test_a_gallery_of_vectors_takes_vectors():
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(6, 16)), np.repeat([0, 1, 2, 3], [600, 4, 4, 1])
    gallery = Gallery.from_embeddings(centres[labels] + rng.normal(0, 0.2, (609, 16)), labels)
    gallery.export_answers("out.jax")
    queries = np.float32(3 * centres + rng.normal(0, 0.5, (6, 16)))
    found, expected = support.exported("out.jax")(queries), gallery.predict(queries)
    assert json.loads(bytes(found["names"])) == found["label"][:4].tolist() == [0, 1, 2, 3]
    assert found["known"].tolist() == [answer.known for answer in expected]
    assert_allclose(found["confidence"], [answer.confidence for answer in expected], atol=1e-3)


def test_refusals(fewshot):
    gallery = ROOT / "tests/formats/1/glyphs.gallery"
    for arguments, message in (
        (("--model", gallery), "name it without --model"),
        ((ROOT / "tests/formats/1/oneshot.safetensors",), "has no classes"),
        (("--false-accept-rate 0.1",), "needs a gallery or a classifier"),
    ):
        done = fewshot("export --out x.jax", *arguments)
        assert done.status == 1 and message in done.err and not Path("x.jax").exists()
