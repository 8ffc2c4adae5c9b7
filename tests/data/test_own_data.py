"""Data sets as people keep them: split folders, links, value ranges and copies."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fewshot_jax import FewshotError, load_model
from fewshot_jax.data import splits
from fewshot_jax.data.images import folders
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from tests.support import TINY

STYLE = Preprocessing(8)


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape or (8, 8), np.uint8)


def fill(*places, count=3):
    """Different images in each of these folders under `data`."""
    for place in places:
        Path("data", place).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image = Image.fromarray(noise([number, *place.encode()]))
            image.save(Path("data", place, f"{number}.png"))


def by_image(name="data", stream=False):
    return splits.by_image(open_source(name), STYLE, 0, stream)


def census(data):
    return dict(zip(data.class_names, data.counts.tolist(), strict=True))


def found():
    return {
        split: {name: [n for _, n in files].count(name) for _, name in files}
        for split, files in folders.split_files(Path("data")).items()
    }


@pytest.mark.parametrize(
    "layout",
    [
        "train/{} test/{} val/{}",
        "Training/{} TESTING/{} Validation/{}",
        "train_set/{} test-set/{} dev/{}",
        "pets/train/{} pets/test/{} pets/val/{}",
        "archive/pets/train/{} archive/pets/test/{} archive/pets/valid/{}",
        "seg_train/seg_train/{} seg_test/seg_test/{} val2017/{}",
        "{}/train {}/test {}/val",
    ],
)
def test_split_folders_are_used_as_they_are(layout):
    for place, count in zip(layout.split(), (4, 3, 2), strict=True):
        fill(place.format("cat"), place.format("dog"), count=count)
    split = by_image()
    parts = split.train, split.held_out, split.validation
    assert [census(part) for part in parts] == [{"cat": n, "dog": n} for n in (4, 3, 2)]
    assert split.role == "test"
    assert [name for _, name in folders.labelled_files(Path("data"))] == ["cat"] * 4 + ["dog"] * 4


def test_classes_that_a_split_lacks_shift_no_label():
    fill("train/ant", "train/cat", "train/dog", "test/bee", "test/Dog")
    Path("data/test/cat").mkdir()
    split = by_image()
    assert census(split.held_out) == {"ant": 0, "cat": 0, "dog": 3}
    assert "3 test images are left out" in split.description and "bee" in split.description


def test_an_unlabelled_test_folder_is_left_out_by_name(caplog):
    fill("train/cat", "train/dog", "val/cat", "val/dog", "test", "extra")
    split = by_image()
    assert (split.role, len(split.held_out), split.validation) == ("validation", 6, None)
    assert "data/extra and 3 more" in caplog.text


@pytest.mark.parametrize("train", ["train", "train/steam"])
def test_a_class_may_be_called_train(train):
    fill(train, "bus", "car", "test")
    if train == "train/steam":
        shutil.rmtree("data/test")
    assert {"bus": 3, "car": 3, "train": 3}.items() <= found()["train"].items()


@pytest.mark.parametrize(
    "names",
    [
        "steam_train toy_train",
        "blood_test unit_test",
        "steam_train blood_test web_dev",
        "train steam_train",
        "Toy-Train test",
    ],
)
@pytest.mark.parametrize("below", ["", "/2023 /2024"])
def test_a_class_may_end_in_a_splits_name(names, below):
    fill(*(name + inner for name in names.split() for inner in below.split() or [""]))
    assert found() == {"train": dict.fromkeys(names.split(), 6 if below else 3)}


@pytest.mark.parametrize("read", [folders.image_files, folders.labelled_files, open_source])
def test_files_of_unread_types_are_counted_once_and_litter_is_not(read, caplog):
    fill("cat", "dog/deep")
    for name in ("cat/Thumbs.db", "dog/desktop.ini", ".DS_Store", "cat/._0.png"):
        Path("data", name).touch()
    read(Path("data"))
    assert not caplog.messages
    for name in ("cat/1.DNG", "dog/deep/2.DNG", "notes.txt"):
        Path("data", name).touch()
    read(Path("data"))
    [warning] = caplog.messages
    assert "2 .DNG, 1 .txt" in warning and "data/cat/1.DNG" in warning


def test_a_split_that_is_read_as_a_class_is_named(caplog):
    fill("pets_train/cat", "pets_train/dog", "val/cat", "val/dog")
    assert found() == {"train": {"pets_train": 6, "val": 6}}
    assert "data/val is read as a class" in caplog.text


def test_splits_without_classes_are_refused():
    fill("train", "test")
    with pytest.raises(FewshotError, match="divided into splits"):
        folders.labelled_files(Path("data"))


def test_a_wrapper_is_no_class_but_a_lone_class_is():
    fill("pets/cat")
    fill("pets/dog")
    assert found() == {"train": {"cat": 3, "dog": 3}}
    assert {name for _, name in folders.labelled_files(Path("data/pets/cat"))} == {"0", "1", "2"}
    shutil.rmtree("data/pets/dog")
    assert {name for _, name in folders.labelled_files(Path("data/pets"))} == {"cat"}


def test_one_shot_training_validates_on_new_classes_and_never_reads_the_test_split():
    fill(*(f"{split}/{name}" for split in ("train", "test", "val") for name in "abcde"))
    split = splits.by_class(open_source("data"), STYLE, False)
    assert (len(split.train), len(split.held_out)) == (9, 6)
    fill("val/y", "val/z")
    split = splits.by_class(open_source("data"), STYLE, False)
    assert (len(split.train), census(split.held_out)) == (15, {"y": 3, "z": 3})


@pytest.mark.parametrize("target", ["..", "../..", ".", "../dog", "../dog/puppy", "../../data"])
def test_a_link_takes_no_other_class(target):
    fill("cat", "dog", "dog/puppy", "../elsewhere")
    Path("data/cat/link").symlink_to(target)
    Path("data/up").symlink_to("..")
    Path("data/alias").symlink_to("dog")
    Path("data/owl").symlink_to("../elsewhere")
    assert found() == {"train": {"cat": 3, "dog": 6, "owl": 3}}
    if "dog" not in target:
        assert len(list(folders.image_files(Path("data/cat")))) == 3


def test_an_npz_may_hold_splits():
    x, y = noise(0, 12, 8, 8), np.arange(12) % 2
    for pattern in ("{}_{} x y", "{}_{} X Y", "{1}_{0} images labels"):
        form, *kinds = pattern.split()
        parts = {"train": slice(6), "test": slice(6, 10), "val": slice(10, 12)}
        arrays = zip(kinds, (x, y), strict=True)
        np.savez("d.npz", **{form.format(k, s): a[parts[s]] for k, a in arrays for s in parts})
        split = by_image("d.npz")
        assert (split.held_out.images[..., 0] == x[6:10]).all() and len(split.validation) == 2


GREY = noise(1, 6, 8, 8) // np.uint8([16, 8, 4, 2, 1, 1])[:, None, None]
GREY[5, 0, 0] = 255
OVER = np.where(GREY == 255, 1.02, GREY / 255)
RANGES = {
    "a little over one": (np.float32(OVER), GREY),
    "a little under zero": (np.float32(np.where(GREY, GREY / 255, -0.03)), GREY),
    "one wild value": (np.float32(np.where(np.arange(384) == 320, 9, OVER.ravel())), GREY),
    "floats to 255": (np.float32(GREY), GREY),
    "mask": (np.uint8(GREY % 2), GREY % 2 * 255),
    "16 bits": (np.uint16(GREY) * 257, GREY),
    "12 bits": (np.uint16(np.round(GREY * (4095 / 255))), GREY),
    "8 bits in 16": (np.uint16(GREY), GREY),
    "one black frame": (np.where(GREY < 16, GREY % 2, GREY),) * 2,
}


@pytest.mark.parametrize("name", RANGES)
def test_a_data_set_has_one_white(name):
    stored, expected = (each.reshape(6, 8, 8) for each in RANGES[name])
    np.savez("data.npz", images=stored, labels=np.arange(6))
    for label, image in enumerate(stored):
        Path(f"data/{label}").mkdir(parents=True)
        Image.fromarray(image).save(f"data/{label}/0.tif")
    for form in ("data.npz", "data"):
        assert np.array_equal(open_source(form).load("train", STYLE).images[..., 0], expected)


def test_a_model_reads_new_images_with_its_training_sets_white(fewshot):
    np.savez("d.npz", images=(stored := RANGES["12 bits"][0]), labels=np.arange(6) % 2)
    flags = "--size 8 --steps 1 --loss logloss --no-report --out run"
    assert fewshot("train-mcr --dataset d.npz", TINY, flags).status == 0
    Image.fromarray(stored[0]).save("dim.png")
    model = load_model("run")
    assert np.array_equal(model.prepare(stored)[..., 0], GREY)
    assert (model.prepare(["dim.png", GREY[0]])[..., 0] == GREY[0]).all()


def test_copies_stay_on_one_side_and_count_once_in_trials():
    np.savez("d.npz", images=np.tile(noise(0, 50, 8, 8), (3, 1, 1)), labels=np.arange(150) % 5)
    for stream in (False, True):
        split = by_image("d.npz", stream)
        train, held = ({x.tobytes() for x in part.in_memory().images} for part in split[:2])
        assert (len(split.train), len(split.held_out)) == (120, 30) and not train & held
    split = splits.by_class(open_source("d.npz"), STYLE, False)
    assert list(split.held_out.counts) == [10, 10]
    few = splits.at_most(open_source("d.npz").load("train", STYLE), 1000)
    assert len(few) == len(np.unique(few.images, axis=0)) == 50


def test_copies_are_found_across_formats_and_splits_and_named_across_classes(caplog):
    fill("train/cat", "train/dog", "test/cat", "test/dog")
    with Image.open("data/train/cat/0.png") as image:
        image.convert("RGB").save("data/test/cat/as colour.bmp")
        image.save("data/test/cat/as palette.gif")
        image.save("data/train/dog/misfiled.webp", lossless=True)
    for side in (200, 300):
        photo = Image.fromarray(noise(side, side, side, 3))
        photo.save(f"data/train/dog/{side}.jpg")
        photo.save(f"data/test/dog/{side}.jpg", comment="tagged")
    with Image.open("data/train/dog/200.jpg") as image:
        image.save("data/test/dog/200.png")
    Image.fromarray(noise(0, 300, 300, 3)).save("data/test/dog/another.jpg")
    split = by_image()
    assert census(split.held_out) == {"cat": 3, "dog": 4} and "5 test images" in split.description
    [warning] = caplog.messages
    assert "train/cat/0.png" in warning and "train/dog/misfiled.webp" in warning
