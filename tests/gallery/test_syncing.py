"""Galleries that follow their source: sync, one label, renaming, and batches with a bad image."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fewshot_jax import FewshotError, Gallery
from tests import support


def test_sync_follows_every_kind_of_change_and_says_so(fewshot):
    support.glyph_folder("in", range(4), range(3))
    fewshot("enroll in --out g")
    Path("in/glyph 0").rename("in/zero")
    Path("in/zero/2.png").unlink()
    Path("in/glyph 1/0.png").rename("in/glyph 2/moved.png")
    support.glyph(1, 7).save("in/glyph 1/1.png")
    support.glyph(2, 7).save("in/glyph 2/new.png")
    shutil.rmtree("in/glyph 3")
    assert "--sync" in fewshot("enroll in --out g").err
    assert fewshot("enroll in --out g --sync").out.splitlines() == [
        "renamed the class glyph 0 to zero",
        "moved glyph 1/0.png to glyph 2/moved.png",
        "changed glyph 1/1.png",
        "added glyph 2/new.png",
        "removed glyph 0/2.png",
        *(f"removed glyph 3/{hand}.png" for hand in range(3)),
    ]
    synced, fresh = Gallery.load("g"), Gallery().add_folder("in")
    assert synced.names == fresh.names
    assert_allclose(synced.embeddings, fresh.embeddings, atol=1e-5)
    Path("in").rename("elsewhere")
    assert fewshot("enroll elsewhere --out g --sync").out == "Nothing has changed.\n"


@pytest.mark.parametrize("trouble", ["gone", "empty", "empty class", "dead link", "other", "bad"])
def test_a_source_that_is_not_all_there_changes_nothing(trouble):
    gallery = Gallery().add_folder(support.glyph_folder("in", range(2)))
    shutil.rmtree("in/glyph 0" if trouble in ("empty class", "dead link", "bad") else "in")
    {
        "gone": lambda: None,
        "empty": Path("in").mkdir,
        "empty class": Path("in/glyph 0").mkdir,
        "dead link": lambda: Path("in/glyph 0").symlink_to("unmounted"),
        "other": lambda: support.glyph_folder("in", [5, 6]),
        "bad": Path("in/glyph 1/half copied.png").touch,
    }[trouble]()
    with pytest.raises(FewshotError):
        gallery.sync("in")
    assert gallery.names == ["glyph 0/0.png", "glyph 1/0.png"]


def test_labels_tables_and_renaming_from_the_command_line(fewshot):
    support.glyph_folder("in", range(3), range(2))
    fewshot("enroll --label one --out g", Path("in/glyph 0"), Path("in/glyph 1/0.png"))
    Path("in/more.csv").write_text("glyph 2/0.png;two\n")
    fewshot("enroll in/more.csv --out g")
    assert fewshot("rename g two deux").status == 0
    for refused in ("rename g one deux", "rename g two x", "enroll in in --out g"):
        assert fewshot(refused).status
    assert "--label" in fewshot("enroll --out g", Path("in/glyph 1/1.png")).err
    gallery = Gallery.load("g")
    assert gallery.classes == {"deux": 1, "one": 3} and gallery.names[-1] == "deux/0.png"


def test_renaming_changes_no_confidence_since_calibration_follows():
    rng, labels = np.random.default_rng(0), list("abcdef") * 4
    x = np.tile(np.eye(6, 9), (4, 1)) + rng.normal(0, 0.2, (24, 9))
    gallery = Gallery.from_embeddings(x[:6], labels[:6]).calibrate(x[6:18], labels[6:18])
    before = gallery.predict(x[18:])
    after = gallery.rename("a", "a2").predict(x[18:])
    assert [each.label for each in after] == [each.label.replace("a", "a2") for each in before]
    assert [each[1:3] for each in after] == [each[1:3] for each in before]


def test_a_bad_image_need_not_cost_the_other_answers():
    gallery = Gallery().add_folder(support.glyph_folder("in", range(2)))
    batch = ["missing.png", "in/glyph 1/0.png", None, np.zeros((9, 9)), support.glyph(0, 1)]
    with pytest.raises(FewshotError, match=r"missing\.png"):
        gallery.predict(batch)
    answers = gallery.predict(batch, strict=False)
    assert [each.label for each in answers] == ["", "glyph 1", "", "", "glyph 0"]
    assert [each.reason[:7] for each in answers] == ["missing", "", "Image 2", "Image 3", ""]
    assert not gallery.predict(["missing.png"], strict=False)[0].known
