"""Using more cores than the tests may have."""

import numpy as np
import pytest

from fewshot_jax import FewshotError, load_model
from fewshot_jax._runtime import cores
from fewshot_jax.cli.process import cpu_devices
from fewshot_jax.data import copies, images
from fewshot_jax.data.settings import Preprocessing
from tests import support


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((1, 128), 1),
        ((2, 8), 2),
        ((8, 128), 8),
        ((6, 128), 4),
        ((64, 128), 8),
        ((64, 4096), 16),
        ((8, 64, 3), 2),
        ((8, 64, 0), 1),
        ((2,), 2),
        ((8,), 4),
        ((64,), 8),
    ],
)
def test_devices_follow_the_cores_and_the_batch(given, expected):
    assert cpu_devices(*given) == expected


@pytest.mark.parametrize(("chosen", "expected"), [(None, 4), ("3", 3)])
def test_a_command_takes_its_devices_from_its_batch_unless_told(glyphs, chosen, expected):
    code = f"""
import os, sys
from fewshot_jax import cli
from fewshot_jax._runtime import cores
if {chosen} is None:
    del os.environ["JAX_NUM_CPU_DEVICES"]
cores.count = lambda: 16
sys.stderr, sys.argv[1:] = sys.stdout, {support.words("train-mcr --dataset", glyphs, support.TINY)}
sys.argv += "--batch-size 64 --steps 1 --loss hscore --no-report".split()
cli.main()"""
    assert f"on {expected} cpu device(s)" in support.python(code, JAX_NUM_CPU_DEVICES=chosen or "")


def test_other_cores_give_the_same_images_in_order(monkeypatch, tmp_path):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    files = [f"{number}.png" for number in range(9)]
    for number, name in enumerate(files):
        support.glyph(number).save(name)
    model, photo = load_model(), Preprocessing(28, 3, "photo")

    def everything():
        read = model.embed_readable([*files, "missing.png"], np.copy)
        assert list(read.problems) == [9] and "missing.png" in read.problems[9]
        paths = [tmp_path / "here" / name for name in files]
        return (
            read.pictures,
            model.embed(files),
            images.prepare(files, photo),
            copies.of_files(paths),
        )

    expected = everything()
    monkeypatch.setattr(cores, "count", lambda: 3)
    monkeypatch.setattr(cores, "_MIN_FOR_PROCESSES", 2)
    monkeypatch.setattr(cores, "_ITEMS_A_WORKER", 2)
    for found, wanted in zip(everything(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    monkeypatch.chdir(tmp_path)  # The workers follow.
    with pytest.raises(FewshotError, match=r"^0\.png: it cannot be read"):
        model.embed(files)
