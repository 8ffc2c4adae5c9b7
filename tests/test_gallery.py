import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from fewshot_jax import FewshotError, Gallery, load_model
from fewshot_jax.models import inference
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
    with pytest.raises(FewshotError, match="not a gallery"):
        Gallery().save("notes")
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


def test_recalibration_is_stored_with_the_gallery(fewshot):
    fewshot("enroll", glyph_folder("in", range(3)), "--out g")
    assert "needs 5 classes" in fewshot("calibrate g in").err
    assert fewshot("calibrate g", glyph_folder("own", range(20, 32), hands=range(4))).status == 0
    gallery = Gallery.load("g", model=load_model())
    assert gallery.model.calibration != load_model().calibration
    assert gallery.predict([glyph(1, 1)])[0].known


def test_mixed_sizes_and_counts_compile_a_bounded_number_of_times():
    model, before = load_model(), inference.embed_batch._cache_size()
    drawings = [glyph(n, side=40 + 7 * n) for n in range(40)]
    together = model.embed(drawings)
    for count in range(1, 24):
        np.testing.assert_allclose(model.embed(drawings[-count:]), together[-count:], atol=1e-4)
    assert inference.embed_batch._cache_size() - before <= 3 * jax.device_count()
