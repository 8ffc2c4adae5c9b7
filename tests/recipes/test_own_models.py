"""The commands on a model that `train` made."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import evaluate, load_model, losses, train
from fewshot_jax.models import MLP, Encoder
from fewshot_jax.models.settings import Architecture
from tests.support import glyph, glyph_folder, read_json

ENCODER = Encoder(Architecture(("4x3p",), 8))


def save_trained(module, shape, white=1):
    images = [glyph(label, hand).resize((16, 16)) for label in range(4) for hand in range(4)]
    inputs = np.reshape(images, (16, *shape)) * np.float32(white / 255)
    loss, labels = losses.supervised_contrastive_loss, np.arange(16) // 4
    train(module, loss, inputs, labels, steps=3, progress=False).save("mine.safetensors")
    return load_model("mine.safetensors")


@pytest.mark.parametrize(
    ("module", "shape"), [(MLP((8,), 8), (16, 16)), (ENCODER, (16, 16, 1))], ids=["MLP", "Encoder"]
)
def test_eval_oneshot_gives_what_evaluate_does(fewshot, module, shape):
    model, folder = save_trained(module, shape), glyph_folder("d", range(10, 15), range(4))
    done = fewshot("eval-oneshot --model mine.safetensors --no-report --out run --dataset", folder)
    assert done.status == 0, done.err
    embeddings = model.embed([glyph(label, hand) for label in range(10, 15) for hand in range(4)])
    expected = evaluate(embeddings, np.arange(20) // 4, ways=5, episodes=2000).accuracy
    found = read_json("run/results.json")["splits"]["all"]["unstructured"]["mean"]
    assert found == pytest.approx(expected, abs=0.02)


def test_init_takes_an_encoder(fewshot, glyphs):
    model = save_trained(ENCODER, (16, 16, 1))
    flags = "--steps 1 --learning-rate 1e-9 --loss hscore --no-report --out run"
    assert fewshot("train-mcr --init mine.safetensors --dataset", glyphs, flags).status == 0
    kernels = (each.variables["params"]["conv1"]["kernel"] for each in (model, load_model("run")))
    assert_allclose(*kernels, atol=1e-6)


def test_a_model_that_a_command_cannot_use_is_refused(fewshot, glyphs):
    save_trained(ENCODER, (16, 16, 1), white=255)
    assert "from 0 to 1" in fewshot("train-mcr --init mine.safetensors --dataset", glyphs).err
    save_trained(MLP((8,), 8), (256,))
    assert "no Encoder" in fewshot("train-mcr --init mine.safetensors --dataset", glyphs).err
    done = fewshot("eval-oneshot --model mine.safetensors --dataset", glyphs)
    assert "not trained on images" in done.err
