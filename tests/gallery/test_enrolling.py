"""Nothing that is enrolled is lost, and nothing is removed that was not named."""

import copy
import errno
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from fewshot_jax import FewshotError, Gallery, load_model
from fewshot_jax._runtime import storage
from tests import support
from tests.embedding.test_photos import disc, photo, tiny  # noqa: F401
from tests.open_set.test_rule import clusters
from tests.support import ROOT, glyph, glyph_folder

BACKBONE = "facebook/dinov2-small"


def draw(path, label, hand=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    glyph(label, hand).save(path)


def test_threads_that_change_a_gallery_never_spoil_anothers_answers():
    x, labels = clusters(12, 6, noise=0.2)
    gallery = Gallery.from_embeddings(x[labels >= 4], labels[labels >= 4])

    def change(label):
        for _ in range(25):
            gallery.add(label, x[labels == label]).save("g")
            gallery.remove(label)
        gallery.add(label, x[labels == label])

    def ask():
        return {gallery.predict(x[labels == 5][0])[0].label for _ in range(60)}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(change, 0), pool.submit(change, 1), *map(pool.submit, [ask] * 2)]
            assert [job.result() for job in jobs] == [None, None, {5}, {5}]
    finally:
        sys.setswitchinterval(interval)
    assert gallery.classes == dict.fromkeys([0, 1, *range(4, 12)], 6)
    assert Gallery.load("g").predict(x[labels == 5][0])[0].label == 5
    assert len(copy.deepcopy(gallery).remove(0).classes) == len(gallery.classes) - 1


def test_a_stored_rule_that_belongs_to_other_examples_is_fitted_again():
    x, labels = clusters(8, 4, noise=0.2)
    Gallery.from_embeddings(x[4:], labels[4:]).save("fewer")
    (fresh := Gallery.from_embeddings(x, labels)).save("g")
    (header, arrays), (stale, its) = (storage.load(Path(n), "gallery") for n in ("g", "fewer"))
    arrays |= {name: array for name, array in its.items() if name.startswith("rule/")}
    storage.save(Path("g"), "gallery", header | {"rule": stale["rule"]}, arrays)
    assert Gallery.load("g").predict(x) == fresh.predict(x)


def test_a_path_removes_the_example_that_came_from_it_and_no_other(fewshot, monkeypatch):
    files = ["day1/star/1.png", "day2/star/1.png", "day2/star/old/1.png", "day2/loose.png"]
    for number, file in enumerate([*files, "day1/moon/1.png", "day1/tab\there/1.png"]):
        draw(file, number)
    whole = Gallery().add_folder("day1").add_folder("day2")
    for number, file in enumerate(files):
        whole.save("g", overwrite=True)
        assert fewshot("remove g", file).status == 0
        gone = {*map(bytes, whole.images)} - {*map(bytes, Gallery.load("g").images)}
        assert gone == {load_model().prepare([glyph(number)]).tobytes()}

    whole.save("g", overwrite=True)
    assert "no such example" in fewshot("remove g day3/star/1.png").err
    Path("day2/loose.png").unlink()
    assert fewshot("remove g moon/ day2/loose.png day2/star/old").status == 0
    assert Gallery.load("g").classes == {"star": 2, "tab\there": 1}
    monkeypatch.chdir("day2")  # Here the first day's name is the second day's path.
    assert "could mean" in fewshot("remove ../g star/1.png").err
    monkeypatch.chdir("..")
    printed = fewshot("list g --examples").out.splitlines()[3:]
    names = [Path(line.strip()) for line in printed if line.strip()]
    assert fewshot("remove g", *names).status == 0 and not Gallery.load("g").labels


def test_a_file_that_has_moved_is_removed_by_its_content():
    gallery = Gallery().add_folder(glyph_folder("in", range(2), range(2)))
    shutil.move("in", "moved")
    assert "glyph 1/0.png" not in gallery.remove("moved/glyph 1/0.png").names
    assert len(gallery.names) == 3


def test_an_image_that_another_class_holds_is_refused(fewshot):
    fewshot("enroll", glyph_folder("in", range(3)), "--out g")
    before = Path("g").read_bytes()
    Path("in/glyph 1").rename("in/renamed")
    done = fewshot("enroll in --out g")
    assert done.status == 1 and "renamed/0.png" in done.err and "glyph 1/0.png" in done.err
    assert Path("g").read_bytes() == before
    gallery = Gallery().add("a", [glyph(0)])
    with pytest.raises(FewshotError, match="both 'b' and 'a'"):
        gallery.add("b", [glyph(1), glyph(0)])
    assert gallery.classes == {"a": 1}


def test_a_number_and_its_text_are_one_class():
    x, labels = clusters(8, 8, noise=0.3)
    first = np.arange(64) % 8 < 4
    answers = []
    for form in (int, str):
        gallery = Gallery.from_embeddings(x[first], labels[first])
        answers.append(gallery.calibrate(x[~first], list(map(form, labels[~first]))).predict(x))
    assert answers[0] == answers[1]
    assert gallery.add("3", x[~first & (labels == 3)]).classes[3] == 8 and len(gallery.classes) == 8
    assert 3 not in gallery.remove("3").classes


def tool(label, hand):
    """A thin, shaded thing with a broad head, on white."""
    image = Image.new("RGB", (200, 200), "white")
    canvas = ImageDraw.Draw(image)
    canvas.line((30, 170 - 40 * label, 160, 40 + hand), (120, 120, 130), 7)
    canvas.ellipse((140, 20 + hand, 176, 62), (60, 60, 70))
    return image


@pytest.mark.parametrize(
    ("draw", "backbone"),
    [
        (lambda c, hand: glyph(c, hand), False),
        (lambda c, hand: ImageOps.colorize(glyph(c, hand), ["red", "blue"][c], "white"), False),
        (lambda c, hand: ImageOps.colorize(glyph(0, hand), ["red", "blue"][c], "white"), True),
        (lambda c, hand: disc([(200, 20 * hand, 0), (0, 20 * hand, 200)][c], 0), True),
        (
            lambda c, hand: Image.new("RGB", (50, 50), [(200, 9 * hand, 0), (0, 9 * hand, 200)][c]),
            True,
        ),
        (lambda c, hand: photo(c, hand).convert("L"), True),
        (lambda c, hand: photo(c, hand) if c else glyph(c, hand), True),
        (tool, True),
    ],
    ids=["black", "shapes", "colours", "icons", "swatches", "grey photographs", "mixed", "tools"],
)
@pytest.mark.parametrize("hands", [[1], [1, 2, 3]])
def test_the_examples_choose_the_encoder_and_all_are_kept(tiny, draw, backbone, hands):  # noqa: F811
    gallery = Gallery()
    for label in range(2):
        for hand in hands:  # As a web server would, through one file.
            draw(label, hand).save("upload.png")
            gallery.add(label, "upload.png")
    assert (gallery.model_name == BACKBONE) == backbone
    assert gallery.classes == {0: len(hands), 1: len(hands)}
    assert [each.label for each in gallery.predict([draw(0, 1), draw(1, 1)])] == [0, 1]


def test_no_photograph_is_enrolled_as_ink(tiny):  # noqa: F811
    folder = glyph_folder("in", range(4), range(3))
    for label in range(4):
        photo(label).save(f"in/glyph {label}/photo.jpg")
    assert Gallery().add_folder(folder).model_name == BACKBONE
    with pytest.raises(FewshotError, match=r"4 of these look like photographs: in/glyph 0/photo"):
        Gallery("shipped").add_folder(folder)
    drawings = Gallery().add("many", [glyph(0, hand) for hand in range(60)])
    with pytest.raises(FewshotError, match="reads only drawings"):
        drawings.add("stray", [photo(0)])


def test_no_writer_replaces_a_file_of_another_kind():
    gallery = Gallery.from_embeddings(*clusters(3, 3))
    model = load_model(ROOT / "tests/formats/2/hscore.safetensors")
    writers = {"g": gallery.save, "m": model.save, "e": gallery.export_answers}
    Path("notes").write_text("mine")
    for name, write in writers.items():
        Path(name).touch()  # As `tempfile` leaves it.
        write(name)
        write(name)
    for own, write in [*writers.items(), ("e", model.export), ("e", model.export_answers)]:
        for name in {*writers, "notes"} - {own}:
            before = Path(name).read_bytes()
            with pytest.raises(FewshotError, match=f"{name} exists and is not a"):
                write(name)
            assert Path(name).read_bytes() == before


def test_a_save_that_is_killed_in_its_writer_leaves_nothing_for_good():
    code = (
        "import resource, signal, numpy as np; from fewshot_jax import Gallery\n"
        "gallery = Gallery.from_embeddings(np.eye(200), np.arange(200) // 2)\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); gallery.save('g')"
    )
    with pytest.raises(AssertionError):
        support.python(code, PYTHONDONTWRITEBYTECODE="1")
    assert len(list(Path().rglob("*"))) > 2
    Gallery.from_embeddings(*clusters(3, 3)).save("g")
    assert {path.name for path in Path().rglob("*")} <= {"g", ".g.shared-lock"}


def test_a_full_disk_names_the_file(fewshot, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    done = fewshot("enroll", glyph_folder("in", range(2)), "--out signs.gallery")
    assert done.status == 1 and "No space left" in done.err and "signs.gallery" in done.err
