"""Users' own tfds builders and prepared copies."""

import errno
import gc
import json
import os
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fewshot_jax import FewshotError
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import open_source

GREY = np.random.default_rng(0).integers(0, 256, (6, 8, 8), np.uint8)
BUILDER = """
from pathlib import Path
import numpy as np
import tensorflow_datasets as tfds

class {name}(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        label = tfds.features.ClassLabel(num_classes=6)
        features = dict(image=tfds.features.{feature}, label=label)
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return dict(train=self._generate_examples())

    def _generate_examples(self):
        for row in range(6):
            yield row, dict(image={image}, label=row)
"""


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    for call in ("socket.socket.connect", "socket.getaddrinfo"):
        monkeypatch.setattr(call, lambda *_, **__: pytest.fail("reached for the network"))


def write_builder(file, name, pictures=None, feature="Image()", image='Path(f"{row}.png")'):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(BUILDER.format(name=name, feature=feature, image=image))
    for row, picture in enumerate(pictures or map(Image.fromarray, GREY)):
        picture.save(f"{row}.png")


def assert_holds(name, expected=GREY):
    data = open_source(name).load("train", Preprocessing(8))
    assert np.array_equal(data.images[np.argsort(data.labels), ..., 0], expected)
    return list(data.labels)


@pytest.mark.parametrize(
    ("file", "builder", "name"),
    [
        ("beside_us.py", "BesideUs", "beside_us"),
        ("code/by_path.py", "AnyName", "code/by_path.py"),
        ("from_new/from_new_dataset_builder.py", "Builder", "from_new"),
    ],
)
def test_a_users_builder_is_found_without_an_import(file, builder, name):
    write_builder(file, builder)
    assert_holds(f"tfds:{name}")


def write_renamed(name, more="", supervised=None):
    """A builder with `photo` and `class_id`, and perhaps a second label, `other`."""
    write_builder(f"{name.lower()}.py", name)
    file = Path(f"{name.lower()}.py")
    text = file.read_text().replace("dict(image=", "dict(photo=")
    text = text.replace("label=label", "class_id=label" + (", other=label" if more else ""))
    text = text.replace("label=row", f"class_id=row{more}")
    file.write_text(text.replace("builder=self,", f"builder=self, supervised_keys={supervised},"))
    return f"tfds:{file}"


def test_features_of_other_names_are_found_unless_that_is_ambiguous():
    assert_holds(write_renamed("Renamed"))
    assert_holds(write_renamed("Supervised", ", other=5 - row", ("photo", "class_id")))
    with pytest.raises(FewshotError, match=r"class_id, other\. Which is the label"):
        open_source(write_renamed("Ambiguous", ", other=5 - row"))


def test_one_bit_and_palette_files_give_their_colours():
    pictures = [Image.fromarray(x > 127) for x in GREY[:3]]
    for x in GREY[3:]:
        pictures.append(Image.fromarray(255 - x))
        pictures[-1].putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    write_builder("modes.py", "Modes", pictures)
    assert_holds("tfds:modes", [*(GREY[:3] > 127) * 255, *GREY[3:]])


def test_deep_files_and_float_tensors_share_one_white():
    grey = GREY // np.uint8([16, 8, 4, 2, 1, 1])[:, None, None]
    write_builder("deep.py", "Deep", [Image.fromarray(np.uint16(x) * 257) for x in grey])
    assert_holds("tfds:deep", grey)
    np.save("x.npy", np.float32(grey / 255))
    tensor = "Tensor(shape=(8, 8), dtype=np.float32)"
    write_builder("floating.py", "Floating", feature=tensor, image='np.load("x.npy")[row]')
    assert_holds("tfds:floating", grey)


def test_a_tfrecord_copy_is_read_where_it_lies():
    from fewshot_jax.data.tfds.records import Records

    write_builder("recorded.py", "Recorded")
    records = Records("recorded").splits["train"].__getitems__(list(range(6)))
    [shard] = Path("prepared").rglob("*.array_record*")
    shard.unlink()
    shard = shard.with_name(shard.name.replace("array_record", "tfrecord"))
    shard.write_bytes(b"".join(struct.pack("<QI", len(r), 0) + r + bytes(4) for r in records))
    info = shard.with_name("dataset_info.json")
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    for picture in Path().glob("*.png"):
        picture.unlink()
    assert_holds("tfds:recorded")
    assert_holds("tfds:recorded:1.0.0")  # With a version, tfds goes by the files alone.
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(FewshotError, match="cut off"):
        open_source("tfds:recorded")


@pytest.mark.parametrize(
    "name", ["kaggle:cats", "huggingface:mnist", "kaggle:3d_cats:1.0.0", "no_such_set"]
)
def test_no_name_is_looked_up_online(name):
    with pytest.raises(FewshotError, match=r"tfds:PATH\.py"):
        open_source(f"tfds:{name}")


def test_it_works_without_array_record(monkeypatch):
    write_builder("anywhere.py", "Anywhere")
    order = assert_holds("tfds:anywhere")
    monkeypatch.setitem(sys.modules, "array_record", None)
    monkeypatch.setenv("TFDS_DATA_DIR", "elsewhere")
    assert assert_holds("tfds:anywhere") == order
    for picture in Path().glob("*.png"):
        picture.unlink()
    assert assert_holds("tfds:anywhere") == order


@pytest.mark.parametrize("fault", ["full", "blocked"])
def test_a_data_folder_that_cannot_be_written_gives_way_to_a_temporary_one(fault, monkeypatch):
    from array_record.python import array_record_module as records

    def writer(path, *options, real=records.ArrayRecordWriter):
        if "prepared" in Path(path).parts:
            raise RuntimeError(f"write() failed: {os.strerror(errno.ENOSPC)}")
        return real(path, *options)

    write_builder(f"{fault}.py", fault.title())
    Path("temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(Path("temporary").resolve()))
    if fault == "full":
        monkeypatch.setattr(records, "ArrayRecordWriter", writer)
    else:
        monkeypatch.setenv("TFDS_DATA_DIR", "0.png/not a folder")
    assert_holds(f"tfds:{fault}")
    gc.collect()
    assert not list(Path("temporary").rglob("*array_record*"))
