"""`train-siamese` on images without labels."""

import numpy as np
import pytest

from fewshot_jax import Gallery, load_model
from fewshot_jax.data import samplers
from fewshot_jax.data.augment import augment
from fewshot_jax.data.settings import Augmentation
from fewshot_jax.data.sources import open_source
from tests.support import TINY, glyph, glyph_folder, read_json


def pile(folder, count):
    folder.mkdir(parents=True)
    for number in range(count):
        glyph(number % 6, 1 + number, side=48).save(folder / f"scan {number}.png")
    return folder


def test_a_pile_trains_an_encoder_for_galleries(fewshot, tmp_path):
    folder = pile(tmp_path / "pile", 120)
    done = fewshot("train-siamese --dataset", folder, TINY, "--steps 150 --out run --no-report")
    assert done.status == 0
    assert "training without labels" in done.err
    assert "If each file is a class of its own, use `fewshot enroll`" in done.err
    config = read_json("run/config.json")
    assert (config["loss"], config["unlabelled"]) == ("hscore", True)
    assert load_model("run").class_names == ()

    examples = glyph_folder(tmp_path / "examples", range(6), hands=(500, 501))
    assert fewshot("enroll", examples, "--model run --out g").status == 0
    answers = Gallery.load("g").predict([glyph(label, 600) for label in range(6)])
    assert [answer.label for answer in answers] == [f"glyph {label}" for label in range(6)]


@pytest.mark.parametrize("name", ["images", "x_train", "X", "arr_0"])
def test_an_npz_may_lack_labels_only_where_they_are_not_needed(fewshot, glyphs, name):
    np.savez("pile.npz", **{name: np.load(glyphs)["images"]})
    source = open_source("pile.npz", may_lack_labels=True)
    assert (source.count, source.unlabelled) == (120, "it has no array `labels`")
    assert "without" in fewshot("train-mcr --dataset pile.npz").err


def test_labels_under_another_name_are_not_passed_over_in_silence(glyphs):
    np.savez("odd.npz", images=np.load(glyphs)["images"], targets=np.arange(120))
    assert "['targets'] are not read" in open_source("odd.npz", may_lack_labels=True).unlabelled


def test_folders_of_classes_keep_their_labels(tmp_path):
    classes = glyph_folder(tmp_path / "classes", range(4), range(3))
    assert not open_source(classes, may_lack_labels=True).unlabelled
    pile(tmp_path / "wrapped/images", 8)
    assert "one subfolder" in open_source(tmp_path / "wrapped", may_lack_labels=True).unlabelled


@pytest.mark.parametrize(
    ("count", "flags", "message"),
    [
        (8, "", "use `fewshot enroll`"),
        (40, "--recipe koch", "leave --recipe out"),
        (40, "--loss pair", "Without labels there is no"),
    ],
)
def test_refusals(fewshot, tmp_path, count, flags, message):
    done = fewshot("train-siamese --dataset", pile(tmp_path / "pile", count), flags)
    assert done.status in (1, 2)
    assert message in done.err
    assert not (tmp_path / "runs").exists()


def test_each_image_comes_twice_an_epoch_with_other_jitter():
    sample = samplers.augmented_copies(12, 8, 2, seed=0)
    batches = [sample(step) for step in range(3)]
    assert sorted(np.concatenate([batch.rows[:4] for batch in batches])) == list(range(12))
    for batch in batches:
        assert batch.rows[:4].tolist() == batch.rows[4:].tolist() == batch.labels[4:].tolist()
        assert len(set(batch.seeds)) == 8


def test_tone_keeps_black_and_the_order_of_levels_and_spares_seed_zero():
    ramp = np.tile(np.arange(16, dtype=np.uint8) * 17, (50, 16, 1))
    toned = np.asarray(augment(Augmentation(tone=0.7), ramp[..., None], np.arange(50), None))[
        ..., 0
    ]
    np.testing.assert_allclose(toned[0], ramp[0] / 255, atol=1e-6)
    assert toned[..., 0].max() < 1e-5
    assert (np.diff(toned) > -1e-5).all()
    assert toned.mean((1, 2)).min() < 0.35 < 0.7 < toned.mean((1, 2)).max()
