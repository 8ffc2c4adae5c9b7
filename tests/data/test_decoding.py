"""Files as cameras, scanners and editors write them, and the ways a program hands them over."""

import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageOps, PngImagePlugin

from fewshot_jax import FewshotError, Gallery
from fewshot_jax.data import images
from fewshot_jax.data.settings import Preprocessing
from tests.support import glyph

UPRIGHT = glyph(3, side=120).crop((0, 15, 120, 105))
PIXELS, STROKES = Preprocessing(24), Preprocessing(32, framing="strokes")
# How a camera stores the picture that each EXIF orientation turns upright.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: x[::-1, ::-1],
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda x: x[::-1, ::-1].T,
    8: lambda x: np.rot90(x, -1),
}


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **{"quality": 95, "lossless": True} | options)
    return file.getvalue()


def encoded(kind, orientation=1):
    if kind == "HEIF":  # pi-heif cannot encode, so libheif wrote these from the same glyph.
        return Path(__file__).with_name("heic").joinpath(f"{orientation}.heic").read_bytes()
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(STORED[orientation](np.asarray(UPRIGHT)))
    if kind == "TIFF":
        image.save(file := io.BytesIO(), kind, exif=exif)
        return file.getvalue()
    return saved(image, kind, exif=exif.tobytes())


def assert_upright(source):
    found = np.asarray(images.decode(source).convert("L"), float)
    assert found.shape == (90, 120) and np.abs(found - np.asarray(UPRIGHT)).mean() < 1


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG", "WEBP", "AVIF", "HEIF"])
def test_every_orientation_comes_out_upright(kind):
    for orientation in STORED:
        Path("image").write_bytes(encoded(kind, orientation))
        assert_upright("image")
        if kind != "HEIF":
            with Image.open("image") as opened:
                assert_upright(opened)


def test_damaged_or_large_metadata_does_not_spoil_the_pixels():
    # Orientation 6, and a resolution whose type says text.
    entries = b"\x12\x01\3\0\1\0\0\0\6\0\0\0" + b"\x1a\x01\2\0\3\0\0\00072\0\0"
    mistyped = b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4)
    sideways = Image.fromarray(np.rot90(np.asarray(UPRIGHT)))
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * (2 << 20), zip=True)
    with warnings.catch_warnings(action="error"):
        assert_upright(saved(sideways, "JPEG", exif=mistyped))
        assert_upright(saved(sideways, "PNG", exif=mistyped, icc_profile=bytes(2 << 20)))
        assert_upright(saved(UPRIGHT, "PNG", pnginfo=text))
        for kind in ("PNG", "JPEG", "WEBP"):
            assert_upright(saved(UPRIGHT, kind, exif=b"Exif\0\0no such block"))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_needs_all_its_pixels_but_not_its_end_marker(options):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    whole = saved(Image.fromarray(noise), "JPEG", **options)
    assert np.array_equal(images.decode(whole[:-2]), Image.open(io.BytesIO(whole)))
    cuts = [len(whole) - missing for missing in (8, 30, 300, len(whole) // 2)]
    if "restart_marker_rows" in options:
        cuts.append(whole.rindex(b"\xff\xd1"))
    for cut in cuts:
        with pytest.raises(FewshotError, match="truncated"):
            images.decode(whole[:cut])


def test_bytes_and_open_files_are_images_too():
    Path("a.png").write_bytes(content := encoded("PNG"))
    expected = images.prepare("a.png", STROKES)
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    with Path("a.png").open("rb") as file, os.fdopen(reading, "rb") as pipe:
        forms = [content, bytearray(content), memoryview(content), io.BytesIO(content), file]
        for form in [*forms, pipe]:
            assert np.array_equal(images.prepare(form, STROKES), expected)
        assert (images.prepare(forms, STROKES) == expected).all() and not file.closed
        assert Gallery().add("a", content).predict(file)[0].label == "a"
    with pytest.raises(FewshotError, match="Image 1: it is not a PNG"):
        images.prepare([content, b"text"], STROKES)
    with Path("a.png").open() as text, pytest.raises(FewshotError, match=r'a.png: .*"rb"'):
        images.prepare(text, STROKES)


def pillows_state():
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    return limits, ImageFile.LOAD_TRUNCATED_IMAGES, dict(Image.OPEN), dict(Image.EXTENSION)


def test_pillows_settings_never_change_even_for_images_past_its_limit(monkeypatch):
    files = [encoded(kind, 6) for kind in ("JPEG", "AVIF", "HEIF")]
    files.append(saved(UPRIGHT, "PNG", icc_profile=bytes(2 << 20)))
    Image.init()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
    before, during, opener = pillows_state(), [], Image.open
    monkeypatch.setattr(
        Image, "open", lambda *a, **k: during.append(pillows_state()) or opener(*a, **k)
    )
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_upright, files))
    assert during and all(state == before for state in [*during, pillows_state()])


def test_a_file_damaged_anywhere_gives_pixels_or_a_named_error():
    rng, refused = np.random.default_rng(0), 0
    for kind in ("TIFF", "PNG", "JPEG", "WEBP", "AVIF", "HEIF"):
        whole = np.frombuffer(encoded(kind, 6), np.uint8)
        for cut in rng.integers(1, len(whole), 12):
            try:
                assert images.prepare(whole[:cut].tobytes(), PIXELS).shape == (1, 24, 24, 1)
            except FewshotError as error:
                refused += str(error).startswith("Image 0: ")
    assert refused > 60


def test_predict_goes_on_past_any_error_of_a_decoder(fewshot, monkeypatch):
    Gallery().add("a", [UPRIGHT]).save("g")
    Path("in").mkdir()
    for name, kind in (("1.webp", "WEBP"), ("2.HEIC", "HEIF"), ("3.avif", "AVIF")):
        Path("in", name).write_bytes(encoded(kind))
    Path("in/0.png").symlink_to("gone.png")
    os.mkfifo("in/pipe.png")
    monkeypatch.setattr("PIL.WebPImagePlugin.WebPImageFile.load", lambda _: 1 / 0)
    done = fewshot("predict g in --format csv")
    assert done.status == 1 and "1.webp: it cannot be read" in done.err and "0.png" in done.err
    assert "2.HEIC,a," in done.out and "3.avif,a," in done.out


@pytest.mark.parametrize("scale", [1.01, 1, 0.02, 7, 255, 260.5, 4000])
def test_a_drawing_in_floats_of_any_scale_is_the_same_drawing(scale):
    floats = Image.fromarray(np.asarray(UPRIGHT, np.float32) / 255 * scale)
    floats.save("floats.tif")
    assert np.array_equal(*images.prepare(["floats.tif", UPRIGHT], STROKES))


def test_a_mask_of_0_and_1_is_a_drawing():
    mask = np.uint8(np.asarray(UPRIGHT) == 0)
    forms = [mask, saved(Image.fromarray(mask), "PNG")]
    assert (images.prepare(forms, STROKES) == images.prepare(UPRIGHT, STROKES)).all()


def test_a_lone_16_bit_image_keeps_its_brightness():
    for kind in ("PNG", "PPM"):
        files = [saved(Image.fromarray(np.full((9, 9), 257 * v, "u2")), kind) for v in (9, 144)]
        assert list(images.prepare(files, PIXELS)[:, 0, 0, 0]) == [9, 144]


def test_far_specks_are_dirt_and_near_dots_are_ink():
    def page(*dots):
        image = Image.new("L", (600, 400), 255)
        image.paste(UPRIGHT, (30, 30))
        for centre in dots:
            ImageDraw.Draw(image).circle(centre, 4, 0)
        return image

    *_, right, bottom = ImageOps.invert(page()).getbbox()
    near, dirt = (right, bottom + 20), [(570, 370), (20, 380), (400, 30)]
    for style in (STROKES, Preprocessing(framing="digits")):
        clean, one, three, dotted, dotted_and_dirty = images.prepare(
            [page(), page(dirt[0]), page(*dirt), page(near), page(near, *dirt)], style
        )
        assert (one == clean).all() and (three == clean).all()
        assert (dotted != clean).any() and (dotted_and_dirty == dotted).all()
