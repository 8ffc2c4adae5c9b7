"""The cache of embeddings: hits, misses, its limit, and everything that can go wrong with it."""

import os
import sqlite3
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from subprocess import run

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fewshot_jax import FewshotError, Gallery, load_model
from fewshot_jax.data.images import decoding
from fewshot_jax.embedding import batches, cache
from fewshot_jax.embedding.model_file import load_encoder
from tests import support

FILE = Path("cache/embeddings.sqlite")
BACKBONE = support.ROOT / "tests/formats/2/backbones/tests/dinov2-tiny"


@pytest.fixture(autouse=True)
def _switched_on(monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE_DIR", "cache")
    monkeypatch.delenv("FEWSHOT_CACHE_MB")
    monkeypatch.setattr(cache, "_WAIT_SECONDS", 0.01)
    cache._warn_once.cache_clear()


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.fixture
def files():
    return sorted(support.glyph_folder("in", range(3), (0, 1)).glob("*/*.png"))


@pytest.fixture
def work(monkeypatch):
    """Call it for how many images were embedded, and how many decoded, since the last call."""
    counts, embed, read = [0, 0], batches.in_batches, decoding.read

    def embedding(program, weights, inputs, *rest):
        counts[0] += len(inputs)
        return embed(program, weights, inputs, *rest)

    def reading(*arguments):
        counts[1] += 1
        return read(*arguments)

    def since():
        found, counts[:] = tuple(counts), (0, 0)
        return found

    monkeypatch.setattr(batches, "in_batches", embedding)
    monkeypatch.setattr(decoding, "read", reading)
    return since


def test_only_new_content_is_embedded(model, files, work):
    first = model.embed_readable(files, np.copy)
    assert work() == (6, 6)
    files[0] = files[0].rename("moved.png")
    again = model.embed_readable(files, np.copy)
    assert work() == (0, 0)
    assert_array_equal(again.embeddings, first.embeddings)
    assert_array_equal(again.pictures, model.prepare(files))

    before = files[1].stat()
    support.glyph(9).save(files[1])
    os.utime(files[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = model.embed_readable(files).embeddings
    assert work()[0] == 1
    assert_allclose(changed, model.embed(files), atol=1e-5)


def test_pictures_and_unusable_files_do_not_start_the_network(model, files, work):
    Path("bad.png").write_text("no image")
    given = ["bad.png", *files, "missing.png"]
    first = model.embed_readable(given)
    work()
    again = model.embed_readable(given, np.copy)
    assert work() == (0, 2 + 2 + 6)
    assert again.problems == first.problems and list(again.problems) == [0, 7]
    assert_array_equal(again.pictures[1:7], model.prepare(files))
    assert_array_equal(again.embeddings[1:7], first.embeddings[1:7])


def test_each_weight_precision_framing_and_view_has_its_own_key(model):
    backbone = load_encoder(BACKBONE, "float32")
    others = [
        model,
        replace(model, views=1),
        replace(model, head_arrays={k: 2 * v for k, v in model.head_arrays.items()}),
        backbone,
        load_encoder(BACKBONE, "int8"),
        replace(backbone, inputs=backbone.inputs.updated(framing="photo")),
        replace(backbone, backbone=backbone.backbone._replace(sha256="other")),
    ]
    assert len({each.cache_key for each in others}) == len(others)
    assert load_model().cache_key == model.cache_key


def test_a_second_enrolment_reads_no_image_or_weight(files, work):
    first = Gallery(BACKBONE).add_folder("in")
    assert work()[0] == 6 * 5
    second = Gallery(BACKBONE).add_folder("in")
    assert work() == (0, 0) and "weights_on" not in vars(second.model)
    for name, column in first._contents.examples.columns.items():
        assert_array_equal(second._contents.examples.columns[name], column)


def test_a_file_that_changes_while_it_is_read_is_not_kept(files):
    entries, original = cache.Entries("model", files[:2]), files[0].read_bytes()
    files[0].write_bytes(b"other")
    entries.add([0, 1], {"x": np.eye(2)})
    files[0].write_bytes(original)
    assert cache.Entries("model", files[:2]).lacking("x") == [0]


def test_it_is_private_and_shows_no_picture_or_digest(model, files):
    read = model.embed_readable(files, np.copy)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (FILE.parent, FILE)] == [0o700, 0o600]
    picture = read.pictures[0]
    for secret in (picture[len(picture) // 2], read.embeddings[0, :8], read.digests[0]):
        assert bytes(secret) not in FILE.read_bytes()


def test_it_can_be_switched_off(model, files, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE_MB", "0")
    assert all(model.embed_readable(files).digests) and not FILE.parent.exists()
    monkeypatch.setenv("FEWSHOT_CACHE_MB", "lots")
    with pytest.raises(FewshotError, match="FEWSHOT_CACHE_MB"):
        model.embed_readable(files)


def numbered_files(count):
    for number in range(count):
        Path(str(number)).write_text(str(number))
    return list(map(str, range(count)))


def test_the_oldest_entries_go_first_at_the_limit(monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE_MB", "1")
    names = numbered_files(600)
    for start in range(0, 600, 100):
        cache.Entries("m", names[start : start + 100]).add(range(100), {"x": np.ones((100, 500))})
        assert FILE.stat().st_size <= 10**6
    gone = cache.Entries("m", names).lacking("x")
    assert gone == list(range(len(gone))) and 300 < len(gone) < 500


@pytest.mark.parametrize("harm", ["garbage", "cut", "flipped"])
def test_damage_costs_no_answer_and_heals(model, files, work, harm):
    expected, content = model.embed_readable(files).embeddings, bytearray(FILE.read_bytes())
    content[-100] ^= 1
    FILE.write_bytes({"garbage": b"x" * 9000, "cut": content[:5000], "flipped": content}[harm])
    work()
    assert_allclose(model.embed_readable(files).embeddings, expected, atol=1e-5)
    assert work()[0] > 0
    model.embed_readable(files)
    assert work() == (0, 0)


def test_a_cache_that_is_locked_or_cannot_be_made_costs_no_answer(
    model, files, monkeypatch, caplog
):
    model.embed_readable(files[:1])
    other = sqlite3.connect(FILE)
    other.execute("BEGIN EXCLUSIVE")
    assert_allclose(model.embed_readable(files).embeddings, model.embed(files), atol=1e-5)
    other.close()
    assert len(caplog.messages) == 1 and FILE.exists()
    monkeypatch.setenv("FEWSHOT_CACHE_DIR", str(files[0] / "below a file"))
    assert_allclose(model.embed_readable(files).embeddings, model.embed(files), atol=1e-5)


def test_two_writers_lose_nothing(monkeypatch):
    monkeypatch.setattr(cache, "_WAIT_SECONDS", 60)
    names = numbered_files(40)

    def write(name):
        cache.Entries("m", [name]).add([0], {"x": [int(name)]})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, names))
    assert [each["x"] for each in cache.Entries("m", names).arrays] == list(range(40))


@pytest.mark.parametrize(
    "trouble, status",
    [
        ("cache.limit = lambda: os._exit(9)", 9),  # This dies in the middle of the transaction.
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))", 0),
    ],
)
def test_a_kill_or_a_full_disk_leaves_earlier_entries(trouble, status):
    names = numbered_files(2)
    cache.Entries("m", names).add([0], {"x": [7]})
    code = f"""import os, resource, numpy; from fewshot_jax.embedding import cache
entries = cache.Entries("m", ["1"]); {trouble}
entries.add([0], {{"x": numpy.ones((1, 10**6))}})"""
    environment = os.environ | {"PYTHONPATH": str(support.ROOT)}
    assert run([sys.executable, "-c", code], env=environment).returncode == status
    assert cache.Entries("m", names).arrays == [{"x": 7}, {}]
