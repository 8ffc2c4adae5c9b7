"""The pretrained backbone: a tiny random one everywhere, and the real one where it can be had."""

import hashlib
import itertools
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageDraw
from safetensors.numpy import save_file
from scipy.special import erf, softmax
from skimage import data

from fewshot_jax import Gallery, load_model, losses
from fewshot_jax.data.images import photos
from fewshot_jax.embedding import pretrained
from fewshot_jax.embedding.model_file import load_encoder
from fewshot_jax.models import vit
from tests import support
from tests.support import ROOT, read_json

WIDTH, PATCH, GRID = 8, 56, 4
real_weights = pytest.mark.skipif(
    not os.environ.get("FEWSHOT_TEST_BACKBONE"), reason="FEWSHOT_TEST_BACKBONE is not set"
)


def write_tiny(folder, registers=0, seed=0):
    """In the hub's layout. Returns the weights."""
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.register_tokens": (1, registers, WIDTH),
        "embeddings.position_embeddings": (1, 1 + GRID**2, WIDTH),
    }
    layers = {
        "embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH),
        "layernorm": (WIDTH,),
    }
    for n in range(3):
        own = {f"attention.attention.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
        own |= {"attention.output.dense": (WIDTH, WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
        own |= {"mlp.fc1": (2 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 2 * WIDTH)}
        layers |= {f"encoder.layer.{n}.{name}": shape for name, shape in own.items()}
        shapes |= {f"encoder.layer.{n}.layer_scale{i}.lambda1": (WIDTH,) for i in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(seed)
    weights = {
        name: np.float32(
            rng.normal("norm" in name and "weight" in name, 0.01 if len(shape) == 4 else 0.4, shape)
        )
        for name, shape in shapes.items()
    }
    Path(folder).mkdir(parents=True)
    save_file(weights, Path(folder, "model.safetensors"))
    config = {"model_type": "dinov2", "hidden_size": WIDTH, "num_hidden_layers": 3, "mlp_ratio": 2}
    config |= {"num_attention_heads": 2, "patch_size": PATCH, "image_size": PATCH * GRID}
    config |= {"num_register_tokens": registers, "layer_norm_eps": 1e-6}
    Path(folder, "config.json").write_text(json.dumps(config))
    return weights


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """It stands in for the default backbone."""
    monkeypatch.setenv("FEWSHOT_MODELS", str(tmp_path / "models"))
    write_tiny(folder := tmp_path / "models" / pretrained.DEFAULT)
    digest = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    monkeypatch.setattr(pretrained, "DEFAULT_SHA256", digest)
    return folder


def photo(label, hand=0, size=(160, 120)):
    """Soft patches of colour, the same for a label."""
    patches = np.random.default_rng(label).uniform(30, 220, (3, 4, 3))
    patches += np.random.default_rng([label, hand]).normal(0, 8, patches.shape)
    image = np.asarray(Image.fromarray(np.uint8(patches.clip(0, 255))).resize(size))
    grain = np.random.default_rng([label, hand]).normal(0, 12, image.shape)
    return Image.fromarray(np.uint8((image + grain).clip(0, 255)))


def photo_folder(folder, labels, hands):
    for label in labels:
        Path(folder, f"thing {label}").mkdir(parents=True)
        for hand in hands:
            photo(label, hand).save(Path(folder, f"thing {label}", f"{hand}.jpg"))
    return Path(folder)


def by_the_paper(w, image):
    """The unfolded network in float64: each block's normalised tokens, and the last attention."""

    def dense(x, name):
        return x @ w[f"{name}.weight"].reshape(len(w[f"{name}.bias"]), -1).T + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = (np.float64(image) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = x.reshape(GRID, PATCH, GRID, PATCH, 3).transpose(0, 2, 4, 1, 3).reshape(GRID**2, -1)
    x = np.r_[w["embeddings.cls_token"][0], dense(x, "embeddings.patch_embeddings.projection")]
    x += w["embeddings.position_embeddings"][0]
    x = np.r_[x[:1], w["embeddings.register_tokens"][0], x[1:]]
    outputs = []
    for layer in (f"encoder.layer.{n}." for n in range(3)):
        q, k, v = (
            dense(norm(x, f"{layer}norm1"), f"{layer}attention.attention.{name}").reshape(-1, 2, 4)
            for name in ("query", "key", "value")
        )
        attention = softmax(np.einsum("ihd,jhd->hij", q, k) / 2, 2)
        mixed = np.einsum("hij,jhd->ihd", attention, v)
        x += (
            dense(mixed.reshape(x.shape), f"{layer}attention.output.dense")
            * w[f"{layer}layer_scale1.lambda1"]
        )
        h = dense(norm(x, f"{layer}norm2"), f"{layer}mlp.fc1")
        x += (
            dense(h * (1 + erf(h / 2**0.5)) / 2, f"{layer}mlp.fc2")
            * w[f"{layer}layer_scale2.lambda1"]
        )
        outputs.append(norm(x, "layernorm"))
    return outputs, attention


@pytest.mark.parametrize("registers", [0, 2])
def test_folded_weights_give_the_papers_network(registers):
    weights, x = write_tiny("tiny", registers), np.random.default_rng(0).random((2, 224, 224, 3))
    model = load_model("tiny")
    expected = [by_the_paper(weights, image)[0][-1][0] for image in x]
    assert_allclose(model.network.apply(model.variables, x), expected, atol=1e-4)


def test_a_gallery_pools_the_patches_that_the_class_token_attends_to():
    weights, x = write_tiny("tiny", 2), np.random.default_rng(0).random((1, 224, 224, 3))
    model = load_encoder("tiny", "float32")
    found = model.network.apply(model.variables, x)[0, : 3 * WIDTH].reshape(3, WIDTH)
    outputs, attention = by_the_paper(weights, x[0])
    pooling = attention[:, 0, 3:].mean(0) * vit._middle(GRID, GRID)
    expected = np.stack([outputs[2][0], pooling @ outputs[2][3:], pooling @ outputs[1][3:]])
    assert_allclose(losses.normalize(found), losses.normalize(expected), atol=1e-4)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_gallery_made_at_a_low_precision_answers_at_another(tiny, precision):
    Gallery(precision=precision).add_folder(photo_folder("in", range(6), range(2))).save("g")
    queries = [photo(label, 5) for label in range(6)]
    low, full = (Gallery.load("g", precision=each) for each in (precision, "float32"))
    for gallery in (low, full):
        assert [each.label for each in gallery.predict(queries)] == [f"thing {n}" for n in range(6)]
    cosines = np.vecdot(low.model.embed(queries), full.model.embed(queries))
    assert 0.995 < cosines.min() < 1 - 1e-6


def test_every_part_of_a_picture_reaches_the_backbone_and_no_pixel_moves_the_rest(tiny):
    model, plain = load_encoder(pretrained.DEFAULT), np.full((120, 360, 3), 200, np.uint8)
    plain[40:80, 160:200] = 0
    [seen] = model.prepare([plain]).astype(int)
    for corner in itertools.product((0, -1), repeat=2):
        changed = plain.copy()
        changed[corner] = 0
        assert 0 < (model.prepare([changed])[0] != seen).any(2).sum() < 20


def test_positions_are_resized_by_pytorchs_kernels():
    # Keys's kernel with a = −0.75, halfway between samples.
    assert_allclose(vit._resampling(8, 4, False)[1, 1:5], [-0.09375, 0.59375, 0.59375, -0.09375])
    row = np.random.default_rng(0).random((1, 37), "f")
    pillows = np.asarray(Image.fromarray(row).resize((16, 1), Image.Resampling.BICUBIC))
    assert_allclose(row @ vit._resampling(37, 16, True).T, pillows, atol=1e-5)


def test_photographs_choose_the_backbone_and_the_gallery_stays_small(fewshot, tiny):
    done = fewshot("enroll", photo_folder("in", range(20), range(2)), "--out g")
    assert "Using facebook/dinov2-small: these are photographs" in done.err
    assert Path("g").stat().st_size < 40 * 4500  # An image alone is 150 kB.
    photo(3, 7).save("new.jpg")
    Path("bad.jpg").write_text("no")
    done = fewshot("predict g new.jpg bad.jpg --format json --sheet s.html")
    assert json.loads(done.out)["label"] == "thing 3" and "bad.jpg" in done.err
    assert float(re.findall(r"([\d.]+)% of 40", fewshot("audit g --sheet a.html").out)[0]) >= 95
    assert Gallery.load("g").predict(["in/thing 5/0.jpg"], false_accept_rate=1e-6)[0].known
    fresh = Gallery().add_folder("in").predict(["new.jpg"])[0]
    assert Gallery.load("g").predict(["new.jpg"])[0].confidence == pytest.approx(fresh.confidence)
    with (tiny / "model.safetensors").open("ab") as file:
        file.write(b" ")
    assert "is damaged, or is another version" in fewshot("predict g new.jpg").err


def disc(colour, hand, ring=False):
    image = Image.new("RGB", (96, 96), "white")
    ImageDraw.Draw(image).circle((48 + hand, 48), 40 - hand, colour)
    if ring:
        ImageDraw.Draw(image).circle((48, 48), 8, "yellow")
    return image


def test_a_photograph_is_never_known_to_drawings_and_cannot_join_them(fewshot):
    fewshot("enroll", support.glyph_folder("in", range(3)), "--out g")
    [answer] = Gallery.load("g").predict([photo(0)], false_accept_rate=0.99)
    assert not answer.known and answer.confidence == 0 and "photograph" in answer.reason
    assert "it is a photograph" in fewshot("predict g", photo_folder("new", [0], [0])).err
    assert "reads only drawings" in fewshot("enroll new --out g").err


def screen(colour, hand):
    """A phone's screen, on which only the header tells the class."""
    image, rng = Image.new("RGB", (390, 844), "white"), np.random.default_rng([*colour, hand])
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 390, 90), colour)
    for top in range(130, 800, 60):
        draw.rectangle((20, top, rng.integers(150, 370), top + 24), "lightgrey")
    return image


@real_weights
@pytest.mark.parametrize(("examples", "mistakes"), [(1, 1), (3, 0)])
def test_screens_that_differ_only_in_the_header_stay_apart(examples, mistakes):
    """One example cannot show that the grey bars vary, so a query may be left in doubt."""
    gallery, colours = Gallery(pretrained.DEFAULT), [(200, 30, 30), (30, 140, 60), (30, 60, 200)]
    for label, colour in enumerate(colours):
        gallery.add(label, [screen(colour, hand) for hand in range(examples)])
    assert len(gallery.labels) == 3 * examples
    answers = gallery.predict([screen(colour, hand) for hand in (7, 8, 9) for colour in colours])
    wrong = [answer for number, answer in enumerate(answers) if answer.label != number % 3]
    assert len(wrong) <= mistakes and not any(answer.known for answer in wrong)


@real_weights
def test_an_object_near_the_edge_is_named():
    def scene(label, left):
        image = Image.fromarray(np.random.default_rng(0).integers(150, 166, (240, 480, 3), "B"))
        thing = Image.fromarray(things[label]).convert("RGB").resize((150, 150))
        image.paste(thing, (left, 45))
        return image

    things = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.camera()]
    gallery = Gallery(pretrained.DEFAULT)
    for label in range(5):
        gallery.add(label, [scene(label, 165)])
    assert [each.label for each in gallery.predict([scene(n, 4) for n in range(5)])] == [*range(5)]


@real_weights
def test_signs_that_differ_by_a_turn_stay_apart():
    def sign(turn, hand):
        image = disc("blue", hand)
        arrow = [(22, 42), (51, 42), (51, 28), (76, 48), (51, 68), (51, 54), (22, 54)]
        ImageDraw.Draw(image).polygon(arrow, "white")
        return image.rotate(turn + hand, fillcolor="white")

    gallery, turns = Gallery(), [0, 90, 180, 270]
    for turn in turns:
        gallery.add(turn, [sign(turn, 0)])
    assert [each.label for each in gallery.predict([sign(turn, 2) for turn in turns])] == turns


def test_a_thumbnail_of_noise_fits_its_row():
    stored = photos.thumbnail(np.random.default_rng(0).integers(0, 2, (224, 224, 3), "B") * 255)
    assert stored.shape == (photos.THUMBNAIL_BYTES,) and photos.shown(stored).shape[2] == 3


@pytest.mark.parametrize("flags", ["", "--recipe finetune --steps 4 --batch-size 8"])
def test_train_mcr_starts_from_the_backbone(fewshot, tiny, flags):
    photo_folder("d/train", range(4), range(10))
    photo_folder("d/test", range(4), range(10, 14))
    done = fewshot("train-mcr --dataset d --out run --precision float32", flags)
    assert done.status == 0 and "Starting from facebook/dinov2-small" in done.err
    assert all(
        each["accuracy"]["mean"] == 1 for each in read_json("run/results.json")["models"].values()
    )
    model = load_model("run")
    assert list(model.predict([photo(2, 20), photo(0, 20)])) == ["thing 2", "thing 0"]
    members, strangers = (
        [photo(c, hand) for c in labels for hand in (20, 21)] for labels in (range(4), range(4, 12))
    )
    assert (
        model.known(model.embed(members)).mean() > 0.5 > model.known(model.embed(strangers)).mean()
    )
    params = model.variables["params"]
    assert ("tuned2" in params) == bool(flags)
    if flags:
        assert not np.array_equal(
            params["tuned2"]["up"]["kernel"], params["block2"]["up"]["kernel"]
        )


def test_train_siamese_adapts_the_backbone_and_eval_measures_both(fewshot, tiny):
    photo_folder("d", range(10), range(4))
    assert fewshot("train-siamese --dataset d --steps 3 --batch-size 8 --out run").status == 0
    for name, flags in (("adapted", "--model run"), ("plain", "")):
        assert (
            fewshot(f"eval-oneshot --dataset d --trials 200 --no-report --out {name}", flags).status
            == 0
        )
        assert read_json(f"{name}/results.json")["splits"]["all"]["unstructured"]["mean"] > 0.9
    assert "dinov2-small" in read_json("plain/results.json")["data"]
    assert Gallery("run").add_folder("d").predict([photo(4, 9)])[0].label == "thing 4"


@pytest.mark.parametrize(
    "command", ["train-mcr --steps 1", "train-siamese --loss prototypical --steps 1"]
)
def test_a_flag_that_the_backbone_cannot_honour_trains_from_scratch(fewshot, command):
    fewshot(command, "--no-report --out run --dataset", photo_folder("d", range(5), range(3)))
    assert read_json("run/config.json")["framing"] == "pixels"


def test_a_backbone_exports():
    write_tiny("tiny")
    model, logo = load_model("tiny"), Image.new("RGB", (448, 112), "teal")
    logo.paste(photo(1).resize((80, 80)), (100, 16))
    model.export("tiny.jax")
    encoder = support.exported("tiny.jax")
    for image in (photo(0), photo(1).resize((300, 400)), logo):
        assert_allclose(encoder(np.asarray(image)[None]), model.embed([image]), atol=5e-3)


def test_a_gallery_and_a_classifier_of_photographs_export_their_answers(fewshot, tiny):
    folder = photo_folder("d", range(4), range(5))
    fewshot("enroll", folder, "--out g")
    fewshot("train-mcr --loss hscore --no-report --out run --dataset", folder)
    queries = photo_folder("q", range(6), [9])
    pixels = np.stack([Image.open(path) for path in sorted(Path(queries).glob("*/*"))])
    for source in ("g", "run"):
        assert fewshot("export", source, f"--out {source}.jax").status == 0
        lines = fewshot("predict", source, queries, "--format json --precision float32").out
        support.assert_same_answers(support.exported(f"{source}.jax")(pixels), lines, 0.03)


@real_weights
def test_the_real_weights_give_transformers_features_and_then_need_no_network(monkeypatch):
    model = load_model(pretrained.DEFAULT)
    for size, expected in read_json(ROOT / "tests/dinov2-small-outputs.json").items():
        x = np.random.default_rng(0).random((2, *map(int, size.split()), 3), "f")[:1]
        assert_allclose(model.network.apply(model.variables, x)[0, :24], expected, atol=1e-4)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("opened a connection"))
    assert load_model(pretrained.DEFAULT).fingerprint == model.fingerprint
