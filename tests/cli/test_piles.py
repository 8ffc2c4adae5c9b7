import csv
import shutil
from pathlib import Path

import pytest

from fewshot_jax.gallery import filing
from tests.support import glyph

SORT = "sort pile --examples labelled --out sorted"
KINDS = {"a": 1, "b": 2, "c": 3}


def files(folder):
    found = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(f.relative_to(folder)): f.read_bytes() for f in found if f.name[0] != "."}


def placed(folder="sorted"):
    """Each folder's images, by the kinds that they really are."""
    kinds = {content: name[0] for name, content in files("pile").items()}
    found = {}
    for name, content in files(folder).items():
        if content in kinds:
            found.setdefault(str(Path(name).parent), []).append(kinds[content])
    return {name: "".join(sorted(each)) for name, each in found.items()}


def table(path="sorted/table.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def name(kind, label, folder="labelled"):
    Path(folder, label).mkdir(parents=True)
    shutil.copy(f"pile/{kind}/0.png", Path(folder, label))


@pytest.fixture(autouse=True)
def _pile():
    """Every kind's files have the same names."""
    for kind, number in KINDS.items():
        Path("pile", kind).mkdir(parents=True)
        for hand in range(4):
            glyph(number, hand).save(f"pile/{kind}/{hand}.png")


def test_suggest_name_and_sort(fewshot):
    before = files("pile")
    assert fewshot("suggest pile --count 3 --out labelled").status == 0
    assert placed("labelled") == {".": "abc"}
    assert "no image that has a class" in fewshot(SORT).err and not Path("sorted").exists()
    kinds = {content: name[0] for name, content in before.items()}
    for file, content in files("labelled").items():
        if kinds[content] != "c":  # That one stays loose, and is no class.
            Path("labelled", kinds[content]).mkdir()
            Path("labelled", file).rename(Path("labelled", kinds[content], file))
    assert fewshot(SORT).status == 0
    assert placed() == {"a": "aaaa", "b": "bbbb", "unknown": "cccc"}
    for row in table():
        assert Path(row["path"]).read_bytes() == Path("sorted", row["copy"]).read_bytes()
        Path("sorted", row["copy"]).write_bytes(b"edited")
    assert files("pile") == before
    assert "Copied 9 of 12" in fewshot("suggest pile --count 99 --out labelled").err
    assert sorted(files("labelled").values()) == sorted(before.values())


def test_sorting_again_keeps_and_learns_what_the_user_did(fewshot):
    name("a", "a"), name("b", "b")
    fewshot(SORT)
    first = files("sorted")
    assert fewshot(SORT).status == 0 and files("sorted") == first
    copies = {row["path"]: Path("sorted", row["copy"]) for row in table()}
    Path("sorted/print").mkdir()
    for file, folder in {"c/1": "b", "a/2": "print"}.items():
        copy = copies[f"pile/{file}.png"]
        copy.rename(Path("sorted", folder, copy.name))
    glyph(9).save(copies["pile/a/1.png"])
    mine = {"sorted/a/notes.txt": b"mine", "sorted/table.csv": b"my notes"}
    for file, content in mine.items():
        Path(file).write_bytes(content)
    for file in (copies["pile/a/1.png"], copies["pile/b/3.png"]):
        mine[file] = file.read_bytes()
    Path("pile/b/3.png").unlink()  # Its copy is now the only one.
    for _ in range(2):
        assert "print" in fewshot(SORT).err
        assert placed() == {"a": "aaa", "b": "bbbcccc", "print": "a"}
        assert {file: Path(file).read_bytes() for file in mine} == mine
    assert len(table("sorted/table (2).csv")) == 11 and not Path("sorted/unknown").exists()


def test_a_kill_leaves_nothing_that_passes_for_a_correction(fewshot, monkeypatch):
    name("a", "a"), name("b", "b")
    copy, calls = shutil.copyfile, []

    def dying(source, target):
        if len(calls) == 10:
            Path(target).write_bytes(b"half")
            raise KeyboardInterrupt
        calls.append(copy(source, target))

    with monkeypatch.context() as patch:
        patch.setattr(filing.shutil, "copyfile", dying)
        assert fewshot(SORT).status == 130 and placed()["unknown"] == "cc"
    name("c", "c")
    assert fewshot(SORT).status == 0
    assert placed() == {kind: 4 * kind for kind in KINDS} and len(files("sorted")) == 14


def test_folders_within_the_pile_are_not_sorted_and_others_are_refused(fewshot):
    for kind in KINDS:
        name(kind, kind, "pile/labelled")
    for _ in range(2):
        assert fewshot("sort pile --examples pile/labelled --out pile/sorted").status == 0
        assert len(table("pile/sorted/table.csv")) == 12
    assert "1 of 12" in fewshot("suggest pile --count 1 --out pile/labelled").err
    before = files(".")
    for out in ("pile", ".", "pile/labelled", "pile/labelled/a"):
        done = fewshot("sort pile --examples pile/labelled --out", out)
        assert done.status == 1 and "a folder of its own" in done.err
    assert files(".") == before


def test_copies_bad_files_and_odd_names(fewshot):
    shutil.copy("pile/a/1.png", "pile/a/=1+1 <b>.png")
    Path("pile/broken.png").write_bytes(b"no image")
    labels = {"a": "../<i>up", "b": "=SUM(1)", "c": "Unknown"}
    Path("labels.csv").write_text("".join(f"pile/{k}/0.png,{v}\n" for k, v in labels.items()))
    done = fewshot("sort pile --examples labels.csv --out sorted")
    assert done.status == 1 and "broken.png" in done.err
    assert placed() == {"_.__i_up": "aaaaa", "=SUM(1)": "bbbb", "unknown": "cccc"}
    *rows, broken = table()
    assert "broken.png" in broken["problem"] and not broken["copy"]
    assert not [cell for row in rows for cell in row.values() if cell.startswith("=")]
    confidences = [float(row["confidence"]) for row in rows[:5]]
    assert confidences == sorted(confidences)
    page = Path("sorted/index.html").read_text()
    assert page.count("<figure") == 13 and "<b>" not in page and "<i>" not in page


def test_classes_that_differ_by_case_stay_apart_and_an_image_has_one_class(fewshot):
    Path("labels.csv").write_text("pile/a/0.png,X\npile/b/0.png,x\n")
    assert fewshot("sort pile --examples labels.csv --out sorted").status == 0
    assert placed() == {"X": "aaaa", "x (2)": "bbbb", "unknown": "cccc"}
    name("a", "one"), name("a", "two")
    assert "both 'one' and 'two'" in fewshot(SORT).err
