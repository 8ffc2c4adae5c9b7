"""Both training commands, from their flags to the files that they leave."""

import json
import re
import tempfile
import typing
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import load_model, recipes
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.recipes import tasks
from fewshot_jax.recipes.settings import SiameseLoss
from fewshot_jax.training import devices
from fewshot_jax.training.task import feed
from tests import support
from tests.embedding.test_photos import photo_folder, write_tiny
from tests.support import TINY, read_json
from tests.training.test_training import weights_of


def test_train_mcr_learns_compiles_its_step_once_and_fills_its_folder(fewshot, glyphs, caplog):
    with jax.log_compiles():
        done = fewshot(
            "train-mcr --dataset",
            glyphs,
            TINY,
            "--steps 150 --out run --checkpoint-every 100 --tensorboard",
        )
    assert done.status == 0 and re.search("H-score +log-loss", done.out) and "left" in done.err
    assert len(re.findall("Finished XLA compilation", caplog.text)) <= 12
    assert (
        len(re.findall(r"Compiling .*int32\[10,6,24\]", caplog.text)) == 2
    )  # a step for each model
    files = {path.name for path in Path("run").iterdir()}
    assert {
        "config.json",
        "metrics.jsonl",
        "results.json",
        "model.safetensors",
        "report.html",
    } <= files
    assert list(Path("run/tensorboard/hscore").glob("events.*"))
    assert all(
        each["accuracy"]["mean"] > 0.9 for each in read_json("run/results.json")["models"].values()
    )
    assert not re.search(r"""(src|href)=["'](?!data:)""", Path("run/report.html").read_text())

    model, images = load_model("run"), np.load(glyphs)["images"]
    probabilities = model.predict_proba(images)
    assert model.head == "hscore" and probabilities.min() >= 0
    assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    assert_allclose(model.predict_proba(images[17:18]), probabilities[17:18], atol=1e-3)
    assert_allclose(model.predict_proba(images[::-1]), probabilities[::-1], atol=1e-3)
    assert list(model.predict(images[[0, 119]])) == ["glyph 0", "glyph 11"]
    support.glyph(3, side=400, pen=12).save("big.png")
    assert json.loads(fewshot("predict run big.png --format json").out)["label"] == "glyph 3"


@pytest.mark.parametrize("loss", typing.get_args(SiameseLoss))
def test_every_siamese_loss_falls(loss, glyphs):
    with np.load(glyphs) as arrays:
        data = Dataset.named(255 - arrays["images"][:, ::3, ::3, None], arrays["labels"])
    changes = {
        "layers": ("8x3p",),
        "size": 16,
        "features": 12,
        "optimizer": "adamw",
        "orientations": 1,
    }
    recipe = recipes.SIAMESE["fast"].updated(
        **changes, loss=loss, steps=80, batch_size=24, scale=5.0
    )
    task = tasks.siamese_task(recipe, data)
    state, take_step = task.compiled()
    state = devices.replicate(state)
    totals = []
    for inputs in feed(task, [range(i, i + 1) for i in range(80)], 1):
        state, _ = take_step(state, *inputs)
        totals.append(float(state.totals["loss"]))
    first, last = totals[9], totals[-1] - totals[-11]
    assert last < first - 0.1 * abs(first)


@pytest.mark.parametrize("flags", ["--head l1 --optimizer sgd", "--head l2 --optimizer adam"])
def test_the_koch_recipe_keeps_its_best_weights(fewshot, glyphs, flags):
    small = "--size 16 --layers 8x3p --features 32 --initializer he --validate-every 10"
    command = ("train-siamese --recipe koch --no-report --dataset", glyphs, small, flags)
    assert fewshot(*command, "--steps 40 --out long").status == 0
    lines = [json.loads(line) for line in Path("long/metrics.jsonl").read_text().splitlines()]
    validations = [line for line in lines if "validation_unstructured" in line]
    assert [line["step"] for line in validations] == [10, 20, 30, 40]
    best = max(validations, key=lambda line: line["validation_unstructured"])["step"]
    fewshot(*command, "--out short --no-keep-best --steps", best)
    assert (weights_of("long") == weights_of("short")).all()


def test_koch_hour_soon_tells_pairs_apart_by_the_sign_of_their_logit(fewshot, glyphs):
    small = "--size 16 --layers 8x3p --features 256 --batch-size 24 --steps 120"
    done = fewshot(
        "train-siamese --recipe koch-hour --no-report --out run --dataset", glyphs, small
    )
    assert done.status == 0
    model, data = load_model("run"), np.load(glyphs)
    embeddings = model.embed(data["images"])
    assert embeddings.min() > 0 and embeddings.max() < 1
    logits = model.scores(data["images"], data["images"])
    same = data["labels"][:, None] == data["labels"]
    assert (logits[same] > 0).mean() > 0.85 and (logits[~same] < 0).mean() > 0.85


def test_train_siamese_then_evaluate_and_fine_tune(fewshot, glyphs):
    assert fewshot("train-siamese --steps 60 --out run --dataset", glyphs, TINY).status == 0
    assert read_json("run/results.json")["splits"]["validation"]["unstructured"]["mean"] > 0.9
    assert "One trial" in Path("run/report.html").read_text()
    done = fewshot("eval-oneshot --model run --shots 2 --no-report --dataset", glyphs)
    assert (
        "10 classes that the model trained on are left out" in done.err
        and "2-way 2-shot" in done.out
        and "4 cpu device(s)" in done.err
    )
    tune = (
        "--init run --steps 1 --learning-rate 1e-9 --batch-size 24 --optimizer adamw "
        "--no-report --out tuned"
    )
    assert fewshot("train-siamese --dataset", glyphs, tune).status == 0
    kernels = [load_model(name).variables["params"]["conv2"]["kernel"] for name in ("run", "tuned")]
    assert_allclose(*kernels, atol=1e-6)


def test_a_collapsed_run_says_so(fewshot):
    grey = np.random.default_rng(0).integers(99, 101, (40, 8, 8), np.uint8)
    np.savez("grey.npz", images=grey, labels=np.arange(40) % 10)
    done = fewshot(
        "train-siamese --recipe koch --dataset grey.npz --size 8 --layers 2x3 --features 4 "
        "--steps 5 --no-report"
    )
    assert "cannot be told from chance" in done.err and "guessing gives 0.693" in done.err
    assert len(read_json("runs/train-siamese-1/results.json")["warnings"]) == 2


def test_colour_photographs_get_nothing_that_suits_only_ink(fewshot):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(5), [30, 12, 8, 6, 4])
    photos = rng.uniform(0, 120, (5, 1, 1, 3))[labels] + rng.uniform(0, 120, (60, 30, 40, 3))
    np.savez("photos.npz", images=photos / 255, labels=labels)
    done = fewshot(
        "train-siamese --dataset photos.npz --steps 3 --no-report --precision bfloat16 --out run",
        TINY,
    )
    config = read_json("run/config.json")
    assert done.status == 0 and "held out for validation" in done.err
    expected = {
        "framing": "pixels",
        "channels": 3,
        "orientations": 1,
        "views": 1,
        "elastic": 0,
        "composites": 0,
    }
    assert {name: config[name] for name in expected} == expected


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_a_full_disk_while_caching_tokens_is_an_error_that_names_the_folder(fewshot, monkeypatch):
    write_tiny("tiny")
    folder = photo_folder("d", range(2), range(3))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("w+b"))  # noqa: SIM115
    done = fewshot("train-mcr --backbone tiny --blocks 1 --out run --dataset", folder)
    assert done.status == 1 and done.err.endswith(f"on device: {tempfile.gettempdir()}\n")
    assert not Path("run").exists()
