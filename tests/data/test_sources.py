"""Downloads from a loopback server, local archives, caches, and users' data sets."""

import functools
import gzip
import hashlib
import http.server
import io
import os
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fewshot_jax import FewshotError
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source
from fewshot_jax.data.tfds import archives
from tests import support
from tests.support import glyph

DIGITS = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10


@pytest.fixture
def tiny_mnist(tmp_path, monkeypatch):
    """Twenty images under MNIST's file names, with the library told to expect them."""
    monkeypatch.delenv("FEWSHOT_ARCHIVES", raising=False)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    (folder := tmp_path / "served").mkdir()
    for split, files in archives.MNIST.items():
        small = []
        for archive, array in zip(files, (DIGITS, LABELS), strict=True):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (folder / archive.name).write_bytes(content := gzip.compress(header + array.tobytes()))
            small.append(archive._replace(sha256=hashlib.sha256(content).hexdigest(), images=20))
        monkeypatch.setitem(archives.MNIST, split, tuple(small))
    return folder


@pytest.fixture
def server(tiny_mnist, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tiny_mnist)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("FEWSHOT_MIRROR", f"http://127.0.0.1:{server.server_port}")
        yield
        server.shutdown()


def assert_loads(name="mnist"):
    data = open_source(name).load("train", Preprocessing())
    assert (data.images[..., 0] == DIGITS).all() and (data.labels == LABELS).all()


def test_a_cut_download_is_named_and_not_kept(server, tiny_mnist):
    file = tiny_mnist / "t10k-images-idx3-ubyte.gz"
    whole = file.read_bytes()
    file.write_bytes(whole[:500])
    with pytest.raises(FewshotError, match=f"{file.name} failed .cut off"):
        assert_loads()
    file.unlink()
    with pytest.raises(FewshotError, match=f"{file.name} failed .HTTP 404"):
        assert_loads()
    file.write_bytes(whole)
    assert_loads()


def test_without_data_or_network_it_says_what_to_put_where(tiny_mnist, fewshot):
    for command, file in (
        ("train-mcr", "t10k-labels-idx1-ubyte.gz"),
        ("eval-oneshot", "all_runs.zip"),
    ):
        done = fewshot(command)
        assert done.status == 1 and "FEWSHOT_ARCHIVES" in done.err and file in done.err
        assert "refused" in done.err
    assert not Path("runs").exists()


def test_local_copies_are_checked_by_content_and_may_be_unpacked(tiny_mnist, monkeypatch):
    monkeypatch.setenv("FEWSHOT_ARCHIVES", str(tiny_mnist))
    file = tiny_mnist / "train-images-idx3-ubyte.gz"
    whole = file.read_bytes()
    file.write_bytes(whole[:-20])
    with pytest.raises(FewshotError, match=f"{file.name} is damaged"):
        assert_loads()
    file.unlink()
    file.with_suffix("").write_bytes(gzip.decompress(whole))
    assert_loads()


def test_prepared_data_opens_no_connection_and_damage_is_named(server, monkeypatch, caplog):
    assert_loads()
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("opened a connection"))
    [cache] = Path("data/fewshot_arrays").iterdir()
    cache.write_bytes(cache.read_bytes()[:-1])
    assert_loads()
    assert "building it again" in caplog.text
    assert_loads("tfds:fewshot_mnist")
    next(Path("data").rglob("*train.array_record*")).write_bytes(b"damaged")
    with pytest.raises(FewshotError, match=r"fewshot_mnist.*delete that copy"):
        assert_loads("tfds:fewshot_mnist")


def test_omniglot_keeps_alphabet_and_drawer_and_two_first_runs_do_not_collide(tmp_path):
    with zipfile.ZipFile("images_background.zip", "w") as archive:
        archive.writestr("__MACOSX/set/Greek/character01/._0001_01.png", "litter")
        for number in range(8):
            glyph(number).save(content := io.BytesIO(), "PNG")
            character = f"{['Greek', 'Latin'][number // 4]}/character0{number // 2 % 2 + 1}"
            name = f"set/{character}/0001_0{number % 2 + 1}.png"
            archive.writestr(name, content.getvalue())
    code = (
        "from tests.data.test_sources import *\n"
        "archives.OMNIGLOT['background'] = archives.OMNIGLOT['background']._replace(images=8)\n"
        "data = open_source('omniglot').load('train', Preprocessing(105))\n"
        "assert (data.images[5, ..., 0] == glyph(5)).all()\n"
        "print(data.alphabets, data.class_names[3], data.drawers)"
    )
    run = functools.partial(support.python, FEWSHOT_ARCHIVES=str(tmp_path), TFDS_DATA_DIR="data")
    with ThreadPoolExecutor() as pool:
        printed = {*pool.map(run, [code, code]), run(code)}
    assert printed == {"('Greek', 'Greek', 'Latin', 'Latin') Latin/character02 [1 2 1 2 1 2 1 2]\n"}


def test_a_builder_that_needs_tensorflow_names_the_extra(monkeypatch):
    import tensorflow_datasets as tfds

    from fewshot_jax.data.tfds.builders import FewshotMnist

    class NeedsTensorflow(FewshotMnist):
        """Reads its files as the stock builders do."""

        def _split_generators(self, dl_manager):
            return tfds.core.utils.lazy_imports_utils.tensorflow.io.gfile.GFile(os.devnull)

    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(FewshotError, match=r"\[tensorflow\]"):
        open_source("tfds:needs_tensorflow")


def test_a_folder_of_drawings_is_ink():
    source = open_source(support.glyph_folder("in", range(3), hands=range(2)))
    assert (source.kind, source.channels, source.side, source.count) == ("ink", 1, 105, 6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": DIGITS, "labels": LABELS}, "without .'images'"),
        ({"images": DIGITS, "labels": LABELS[:5]}, r"\(20, 28, 28\).*\(5,\)"),
        ({"images": DIGITS, "labels": LABELS.astype(object)}, "plain arrays"),
        ({"images": DIGITS - 128.0, "labels": LABELS}, "from 0 to 1"),
        ({"images": DIGITS.reshape(20, 1, 28, 28), "labels": LABELS}, "must be uint8 of shape"),
    ],
)
def test_a_bad_npz_is_explained(arrays, message):
    np.savez("bad.npz", **arrays)
    with pytest.raises(FewshotError, match=message):
        open_source("bad.npz")


@pytest.mark.parametrize("encoding", ["png", "plain"])
def test_users_builders_may_store_images_as_tfds_does(encoding, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    image = (
        tfds.features.Image()
        if encoding == "png"
        else tfds.features.Tensor(shape=(28, 28, 3), dtype=np.uint8)
    )
    features = tfds.features.FeaturesDict(
        {"image": image, "label": tfds.features.ClassLabel(num_classes=10)}
    )

    def examples(_):
        for row, digit in enumerate(DIGITS):
            Image.fromarray(digit).convert("RGB").save(path := tmp_path / f"{row}.png")
            pixels = path if encoding == "png" else np.asarray(Image.open(path))
            yield row, {"image": pixels, "label": row % 10}

    members = {
        "__module__": __name__,
        "VERSION": "1.0.0",
        "_info": lambda self: tfds.core.DatasetInfo(
            builder=self, features=features, disable_shuffling=True
        ),
        "_split_generators": lambda self, _: {"train": examples(self)},
        "_generate_examples": examples,
    }
    type(f"Own{encoding}", (tfds.core.GeneratorBasedBuilder,), members)
    assert_loads(f"tfds:own{encoding}")


def test_built_in_data_loads_where_nothing_can_be_kept(server, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TFDS_DATA_DIR", "file/data")
    assert_loads()
