"""The same drawing, however it was saved, drawn or photographed, gets the same answer."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from fewshot_jax import FewshotError, Gallery, load_model
from fewshot_jax.data.images import folders
from tests.support import glyph


def tinted(image, ink, paper):
    return ImageOps.colorize(image, ink, paper)


def on_clear(image, ink):
    clear = Image.new("RGBA", image.size, ink)
    clear.putalpha(ImageOps.invert(image))
    return clear


def off_centre(image):
    page = Image.new("L", (900, 600), 255)
    page.paste(image, (760, 20))
    return page


def photographed(label, shadow=False):
    ys, xs = np.mgrid[:900, :900] / 900
    light = (0.45 + 0.5 * xs - 0.3 * (ys - 0.4) ** 2) * (1 - 0.4 * shadow * (xs + ys > 1.2))
    ink = 0.3 + 0.7 * np.asarray(glyph(label, side=900, pen=9)) / 255
    noise = np.random.default_rng(0).normal(0, 3, (900, 900, 1))
    return Image.fromarray(
        np.uint8(np.clip((light * ink)[..., None] * [255, 240, 215] + noise, 0, 255))
    )


def sideways(label):
    image = glyph(label).transpose(Image.Transpose.ROTATE_90)
    image.getexif()[0x0112] = 6
    return image


FORMS = {
    **{f"plain.{suffix}": glyph for suffix in ("png", "JPG", "bmp", "tiff", "webp", "gif")},
    **{
        f"{mode}.tiff": lambda c, m=mode: glyph(c).convert(m)
        for mode in ("1", "P", "LA", "CMYK", "I", "F")
    },
    "16 bit.png": lambda c: Image.fromarray(np.asarray(glyph(c), np.uint16) * 200 + 4000),
    "unit float.tiff": lambda c: Image.fromarray(np.asarray(glyph(c), np.float32) / 255),
    "black on clear.png": lambda c: on_clear(glyph(c), "black"),
    "white on clear.webp": lambda c: on_clear(glyph(c), "white"),
    "clear.gif": lambda c: on_clear(glyph(c), "navy"),
    "sideways.jpg": sideways,
    "sideways.png": sideways,
    "chalk.jpg": lambda c: tinted(glyph(c), "white", "darkgreen"),
    "yellow.png": lambda c: tinted(glyph(c), "yellow", "white"),
    "red on green.png": lambda c: tinted(glyph(c), (255, 0, 0), (0, 130, 0)),
    "small.png": lambda c: glyph(c).resize((32, 32), Image.Resampling.LANCZOS),
    "hairline.png": lambda c: glyph(c, side=3000, pen=2),
    "marker.png": lambda c: glyph(c, side=400, pen=20),
    "corner.png": lambda c: off_centre(glyph(c)),
    "cropped.png": lambda c: glyph(c).crop(ImageOps.invert(glyph(c)).getbbox()),
    "photo.jpg": photographed,
    "shadow.jpg": lambda c: photographed(c, shadow=True),
    "blackboard.jpg": lambda c: ImageOps.invert(photographed(c)),
}


@pytest.fixture(scope="module")
def gallery():
    gallery = Gallery()
    for label in range(12):
        gallery.add(str(label), [glyph(label)])
    return gallery


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gets_the_same_answer(gallery, name):
    for label in (0, 4, 7):
        image = FORMS[name](label)
        image.save(name, **({"exif": image.getexif()} if "sideways" in name else {}))
        [answer] = gallery.predict([name])
        assert (answer.label, answer.known) == (str(label), True)


def test_filled_shapes_stay_apart():
    def shape(sides, radius):
        image = Image.new("L", (200, 200), 255)
        ImageDraw.Draw(image).regular_polygon((100, 100, radius), sides, fill=0)
        return image

    scores = load_model().scores(
        [shape(n, 40) for n in (3, 4, 60)], [shape(n, 90) for n in (3, 4, 60)]
    )
    assert list(scores.argmax(1)) == [0, 1, 2]


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0)
    chunks = (
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c))
        for c in (header, b"IDAT")
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def test_each_unusable_file_is_named_with_its_cause(gallery):
    glyph(0).save("good.png")
    Path("empty.png").touch()
    Path("cut.png").write_bytes(Path("good.png").read_bytes()[:150])
    Path("script.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    Path("huge.png").write_bytes(huge_png())
    Image.new("RGB", (50, 50), "white").save("white.png")
    Image.new("RGBA", (50, 50)).save("clear.png")
    photographed(0).crop((0, 0, 900, 100)).save("paper.png")
    causes = {
        "empty": "empty",
        "cut": "cannot be read",
        "script": "not a PNG",
        "huge": "the limit is",
    }
    causes |= {"white": "blank", "clear": "blank", "paper": "blank", "absent": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(FewshotError, match=f"{name}.png: .*{cause}"):
            gallery.predict([f"{name}.png"])


@pytest.mark.parametrize(
    "array", [np.zeros((2, 9, 9)), np.zeros((9, 9), np.uint8), np.zeros((9, 9, 3), np.uint8)]
)
def test_ambiguous_arrays_are_refused(gallery, array):
    with pytest.raises(FewshotError, match="must be uint8 of shape"):
        gallery.predict(array)


def test_litter_is_ignored_and_accents_have_one_spelling():
    for name in (
        "a/1.PNG",
        "a/deeper/2.jpeg",
        "e\u0301.png",
        "a/._1.PNG",
        "a/Thumbs.db",
        ".DS_Store",
        "__MACOSX/a/1.png",
    ):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).touch()
    Path("in/a/loop").symlink_to(Path("in/a").resolve())
    assert [label for _, label in folders.labelled_files(Path("in"))] == ["a", "a", "é"]
