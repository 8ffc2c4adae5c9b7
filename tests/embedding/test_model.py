"""Whatever `train` makes is a model like any other."""

import json
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import FewshotError, Gallery, load_model, losses, train
from fewshot_jax._runtime import backend
from fewshot_jax.models import MLP
from tests import support
from tests.support import glyph

DRAWINGS = [glyph(label, hand, side=64, pen=8) for label in range(4) for hand in range(4)]
ROWS = np.stack([each.resize((12, 16), 2) for each in DRAWINGS]) / 255
LABELS = np.arange(16) // 4


@pytest.fixture(scope="module")
def trained():
    return train(MLP((32,), 8), losses.supervised_contrastive_loss, ROWS, LABELS, steps=100)


def test_images_of_any_form_are_prepared_as_trainings_rows_were(trained):
    for images in (DRAWINGS, np.stack(DRAWINGS), ROWS):
        assert_allclose(trained.prepare(images), ROWS, atol=1e-6)
        assert_allclose(trained.embed(images), trained.embed(ROWS), atol=1e-4)
    assert list(trained.scores(DRAWINGS[1::4], DRAWINGS[::4]).argmax(1)) == [0, 1, 2, 3]
    with pytest.raises(FewshotError, match="has no classes"):
        trained.predict(DRAWINGS)


def test_it_and_its_gallery_export_and_serve_the_commands(trained, fewshot):
    trained.save("mine")
    for number, image in enumerate(DRAWINGS):
        Path(f"in/{number // 4}").mkdir(parents=True, exist_ok=True)
        image.save(f"in/{number // 4}/{number % 4}.png")
    for command in (
        "export --model mine --out m",
        "enroll in --model mine --out g",
        "export g --out e",
    ):
        assert fewshot(command).status == 0
    prepared = np.float32(trained.prepare(DRAWINGS))
    assert_allclose(support.exported("m")(prepared), trained.embed(ROWS), atol=1e-4)
    lines = fewshot("predict g in --format json --sheet s.html").out
    assert [json.loads(line)["label"] for line in lines.splitlines()] == list(map(str, LABELS))
    support.assert_same_answers(support.exported("e")(prepared), lines, 2e-3)
    assert Gallery.load("g").model.fingerprint == trained.fingerprint


def test_an_own_module_in_bfloat16_is_saved_and_exported():
    module = nn.Dense(3, param_dtype=jnp.bfloat16)
    model = train(module, lambda f: (f**2).mean(), ROWS[:, 0], steps=2)
    model.save("model")
    again = load_model("model", module)
    assert again.variables["params"]["kernel"].dtype == jnp.bfloat16
    again.export("e")
    assert_allclose(support.exported("e")(np.float32(ROWS[:, 0])), model.embed(ROWS[:, 0]), 1e-5)


def test_an_export_multiplies_in_float32_on_any_device():
    load_model().export("e")
    text = jax.export.deserialize(bytearray(Path("e").read_bytes())).mlir_module()
    products = [x for x in text.splitlines() if ".dot_general" in x or ".convolution" in x]
    assert products and all("HIGHEST" in line for line in products)


def test_an_accelerator_is_never_given_mostly_padding(as_on_an_accelerator):
    seen = []

    class Counting(nn.Module):
        @nn.compact
        def __call__(self, x):
            seen.append(len(x))
            return nn.Dense(2)(x.mean((1, 2)))

    model = train(Counting(), lambda f: f.sum(), np.ones((8, 128, 128, 1), "f"), steps=1)
    as_on_an_accelerator()
    model.embed(np.ones((20, 128, 128, 1), "f"))
    assert seen[-1] == 32


@pytest.mark.parametrize(("capability", "expected"), [("7.5", "float32"), ("12.0", "bfloat16")])
def test_bfloat16_is_chosen_only_on_gpus_that_have_it(monkeypatch, capability, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(compute_capability=capability)])
    assert backend.fastest_type.__wrapped__() == expected
