import csv
import io
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from fewshot_jax import FewshotError, Gallery, load_model
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.embedding import batches
from fewshot_jax.evaluation import verification
from tests.support import finish, glyph, glyph_folder, start


def answers(done):
    return [json.loads(line) for line in done.out.splitlines()]


def test_enrol_extend_list_predict_and_remove(fewshot):
    assert fewshot("enroll", glyph_folder("first", range(4)), "--out g").status == 0
    fewshot("enroll", glyph_folder("more", [3, 4], hands=(0, 2)), "--out g")
    assert Gallery.load("g").classes == {f"glyph {c}": 1 + (c > 2) for c in range(5)}
    assert "glyph 4" in fewshot("list g").out

    found = answers(
        fewshot("predict g", glyph_folder("new", [1, 4, 9], hands=[1]), "--format json")
    )
    assert [(each["label"], each["known"]) for each in found[:2]] == [
        ("glyph 1", True),
        ("glyph 4", True),
    ]
    assert not found[2]["known"] and found[2]["confidence"] < 0.5 < found[0]["confidence"]
    assert len(found[0]["runners_up"]) == 2 and found[0]["path"] == "new/glyph 1/1.png"
    assert answers(fewshot("predict g new --format json --false-accept-rate 0.99"))[2]["known"]

    assert fewshot("remove g", Path("glyph 1")).status == 0
    assert "glyph 1" not in Gallery.load("g").classes
    assert "no class named 'nothing'" in fewshot("remove g nothing").err


def test_a_bad_image_spoils_no_other_answer_and_no_gallery(fewshot):
    fewshot("enroll", glyph_folder("in", range(2)), "--out g")
    before = Path("g").read_bytes()
    (glyph_folder("more", [5]) / "broken.png").write_text("no image")
    enrolled, predicted = fewshot("enroll more --out g"), fewshot("predict g more in --format json")
    assert enrolled.status == predicted.status == 1 and Path("g").read_bytes() == before
    assert (
        "broken.png" in enrolled.err
        and "broken.png" in predicted.err
        and len(answers(predicted)) == 3
    )


def test_enroll_never_replaces_another_kind_of_file(fewshot):
    Path("notes").write_text("mine")
    assert fewshot("enroll", glyph_folder("in", [0]), "--out notes").status == 1
    assert Path("notes").read_text() == "mine"


def test_a_gallery_outlives_its_model_and_refuses_another(fewshot):
    replace(load_model(), views=1).save("mine.safetensors")
    fewshot("enroll", glyph_folder("in", range(2)), "--out g --model mine.safetensors")
    load_model().save("other.safetensors")
    Path("mine.safetensors").unlink()
    assert fewshot("predict g in").status == 0
    refused = fewshot("enroll in --out g --model other.safetensors")
    assert (
        refused.status == 1
        and "mine.safetensors" in refused.err
        and "other.safetensors" in refused.err
    )


def test_updates_at_once_lose_nothing():
    processes = [start("enroll", glyph_folder(f"in{c}", [c]), "--out g") for c in range(3)]
    assert [finish(each).status for each in processes] == [0, 0, 0]
    stale = Gallery.load("g")
    assert len(stale.classes) == 3
    with Gallery.updating("g") as gallery:
        gallery.remove("glyph 0")
    with pytest.raises(FewshotError, match="has changed"):
        stale.save("g")


def test_names_stay_text(fewshot):
    names = ["=1+1", "<img src=x onerror=alert(1)>", "[red]\x1b[2J", '漢字, "ß"']
    Path("in").mkdir()
    for label, name in enumerate(names):
        glyph(label).save(f"in/{name}.png")
    fewshot("enroll in --out g")
    assert {each["label"] for each in answers(fewshot("predict g in --format json"))} == set(names)
    rows = list(csv.DictReader(io.StringIO(fewshot("predict g in --format csv").out)))
    assert {"'=1+1", names[3]} <= {row["label"] for row in rows}
    for done in (fewshot("predict g in --sheet sheet.html"), fewshot("list g")):
        assert "\x1b" not in done.out and r"[red]\x1b[2J" in done.out
    page = Path("sheet.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page


def test_calibration_is_stored_with_the_gallery_and_can_be_undone(fewshot):
    def answer():
        return Gallery.load("g", model=load_model()).predict([glyph(1, 1)])[0]

    fewshot("enroll", glyph_folder("in", range(3)), "--out g")
    before = answer()
    assert "needs 5 classes" in fewshot("calibrate g in").err
    assert fewshot("calibrate g", glyph_folder("own", range(20, 32), hands=range(4))).status == 0
    assert answer().known and answer().confidence != before.confidence
    assert fewshot("calibrate g --reset").status == 0 and answer() == before


def test_loose_strangers_calibrate_and_a_loose_member_is_not_taken_for_one(fewshot):
    fewshot("enroll", glyph_folder("in", range(3), range(2)), "--out g")
    look_alikes = [glyph(0, hand).rotate(25, fillcolor=255) for hand in range(20, 50)]
    Path("loose").mkdir()
    for number, image in enumerate(look_alikes[:20]):
        image.save(f"loose/{number}.png")
    glyph(1, 5).save("loose/glyph 1.png")

    def confidences():
        found = Gallery.load("g").predict([glyph(1, 6), *look_alikes[20:]])
        return found[0].confidence, np.mean([each.confidence for each in found[1:]])

    before = confidences()
    assert fewshot("calibrate g loose").status == 0
    after = confidences()
    assert after[1] < before[1] - 0.05 and after[0] > 0.5


def test_a_save_never_drops_examples_unless_told_to():
    first = Gallery().add("a", [glyph(0)])
    first.save("g")
    with pytest.raises(FewshotError, match="holds 1 examples that this gallery lacks"):
        Gallery().save("g")
    Gallery().add("b", [glyph(1)]).add("a", [glyph(0)]).save("g")
    Gallery.load("g").remove("a").save("g")
    assert Gallery.load("g").classes == {"b": 1}
    first.save("g", overwrite=True)
    assert Gallery.load("g").classes == {"a": 1}


def test_the_lock_is_open_to_other_users_whatever_the_umask():
    before = os.umask(0o077)
    try:
        with Gallery.updating("g"):
            [lock] = Path().glob(".g.*lock")
            assert lock.stat().st_mode & 0o666 == 0o666
    finally:
        os.umask(before)


def test_a_sheet_replaces_only_an_earlier_sheet(fewshot):
    fewshot("enroll", glyph_folder("in", range(2)), "--out g")
    glyph(0).save("photo.jpg")
    Path("index.html").write_text("mine")
    Path("link.html").symlink_to("photo.jpg")
    for name in ("photo.jpg", "index.html", "link.html"):
        before = Path(name).read_bytes()
        assert fewshot("predict g photo.jpg --sheet", name).status == 1
        assert fewshot("audit g --sheet", name).status == 1 and Path(name).read_bytes() == before
    assert [fewshot("predict g in --sheet s.html").status for _ in range(2)] == [0, 0]


def test_audit_shows_a_misfiled_example_which_can_be_removed_by_name(fewshot):
    glyph_folder("in", range(4), hands=range(4))
    glyph(2, 9).save("in/glyph 0/<b>.png")
    fewshot("enroll in --out g")
    done = fewshot("audit g --sheet audit.html")
    assert re.search(r"glyph 0/<b>.png +glyph 2", done.out) and "94.1% of 17" in done.out
    page = Path("audit.html").read_text()
    assert page.count("<img") >= 2 and "&lt;b&gt;.png" in page and "<b>" not in page
    assert fewshot("remove g", Path("in/glyph 0/<b>.png")).status == 0
    assert "100.0% of 16" in fewshot("audit g").out
    assert "glyph 0/3.png" in fewshot("list g --examples").out


@pytest.mark.parametrize("head", ["l1", "l2"])
def test_a_learned_head_ranks_a_gallery_of_single_examples(head):
    weights = -(np.random.default_rng(0).exponential(size=192).astype("f") ** 3)
    arrays = {"weights": weights, "scale": np.float32(-0.1), "bias": np.float32(3)}
    model = replace(load_model(), head=head, head_arrays=arrays, views=1)
    drawings = [glyph(c, hand) for c in range(12) for hand in range(3)]
    data = Dataset.named(np.zeros(36), np.arange(36) // 3)
    calibration = verification.calibrate(model.compare, model.embed(drawings), data)
    gallery = Gallery(replace(model, calibration=calibration))
    for label in range(20, 26):
        gallery.add(label, [glyph(label)])
    gallery.save("g")
    queries = [glyph(label, 1) for label in range(20, 40)]
    found = Gallery.load("g").predict(queries)
    best = model.scores(queries, [glyph(label) for label in range(20, 26)]).argmax(1)
    assert [each.label for each in found] == list(20 + best)
    assert sum(each.known for each in found[:6]) >= 5 and sum(e.known for e in found[6:]) <= 2


def test_mixed_sizes_and_counts_compile_a_bounded_number_of_times():
    model, before = load_model(), batches.embed_pixels._cache_size()
    drawings = [glyph(n, side=40 + 7 * n) for n in range(40)]
    together = model.embed(drawings)
    for count in range(1, 24):
        np.testing.assert_allclose(model.embed(drawings[-count:]), together[-count:], atol=1e-4)
    assert batches.embed_pixels._cache_size() - before <= 3 * jax.device_count()
