"""Tables of paths and labels, as spreadsheets save them."""

from pathlib import Path

import pytest

from fewshot_jax import FewshotError
from fewshot_jax.data.images import folders
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from tests import support

CLEAN = "path,label\nimg/a.png,café\nimg/é.png,dog\n"
EXPECTED = [(Path("set/img/a.png"), "café"), (Path("set/img/é.png"), "dog")]


def table(text, encoding="utf-8"):
    Path("set/img").mkdir(parents=True)
    for number, name in enumerate("aébc"):
        support.glyph(number).save(f"set/img/{name}.png")
    Path("set/labels.csv").write_bytes(text.encode(encoding))
    return Path("set/labels.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_encodings_and_delimiters(encoding, delimiter):
    text = CLEAN.replace(",", delimiter).replace("\n", "\r\n")
    assert folders.labelled_files(table(text, encoding)) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "img/a.png,café\rimg/é.png,dog",
        "Tier;Bild\ncafé;img\\a.png\ndog;img\\é.png\n",
        'sep=,\nPets,,\n\n,File name,Class\n1, "img/a.png", café \n,,\n2,img/é.png,dog\n,Total,2',
        "id,label,path,note\n1,cafe\u0301,img/a.png,b.png\n2,dog,img/e\u0301.png,\n",
        CLEAN + "img/a.png,café\nimg/b.png,\nimg/c.png,#N/A\n",
        CLEAN.replace("img/", "set/img/"),
    ],
)
def test_other_layouts(text):
    assert folders.labelled_files(table(text)) == EXPECTED


def test_a_guarded_formula_and_single_letters_stay_as_they_were_meant():
    found = folders.labelled_files(table("img/a.png,'=x\nimg/b.png,o\nimg/c.png,O\n"))
    assert [label for _, label in found] == ["=x", "o", "O"]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "no row with an image"),
        ("path,label\nimg/a.png,\n", "no image that has a class"),
        ("img/a.png,cat,7\n", "2 columns that could hold each image's label"),
        (CLEAN + "img/gone.png,dog\n", "line 4: there is no file set/img/gone.png"),
        (CLEAN + "img/a.png,dog\n", "'café' on line 2, and 'dog' on line 4"),
        (CLEAN + "img/b.png,Dog\n", "'dog' on line 3 and 'Dog' on line 4"),
        (CLEAN + "img/b.png,big, red\n", "line 4: the cells do not fit"),
        (CLEAN + 'img/b.png,"big\nimg/c.png,dog\n', "close every quote"),
        ("path,label,split\nimg/a.png,cat,spare\n", "split 'spare'"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(text, message):
    with pytest.raises(FewshotError, match=message):
        folders.labelled_files(table(text))


def test_a_table_is_a_data_set_with_splits():
    rows = "a.png,x,train", "b.png,y,Training", "c.png,y,test"
    source = open_source(table("path,label,split\n" + "".join(f"img/{row}\n" for row in rows)))
    assert (source.count, source.classes, source.splits) == (2, 2, ("train", "test"))
    assert len(source.load("test", Preprocessing())) == 1


def test_suggested_images_have_no_class_until_they_are_moved():
    folder = support.glyph_folder("in", [0])
    for place in (folder, folder / "glyph 0"):
        support.glyph(1).save(place / f"{folders.UNNAMED}01-x.png")
    assert [label for _, label in folders.labelled_files(folder)] == ["glyph 0"] * 2
