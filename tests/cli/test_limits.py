"""Settings too large to run, and what failed or killed work leaves behind."""

import contextlib
import os
from pathlib import Path

import jax
import pytest

from fewshot_jax import FewshotError, recipes
from fewshot_jax._runtime import backend, storage
from fewshot_jax.models.cnn import Encoder
from fewshot_jax.recipes import memory
from fewshot_jax.training import loop
from fewshot_jax.training.runs import open_run
from fewshot_jax.training.settings import RunOptions
from tests import support
from tests.support import TINY


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("train-mcr --size 100000", "--size"),
        (f"train-mcr --batch-size {10**400}", "--batch-size"),
        ("train-mcr --features 1000000000", "--features"),
        ("train-mcr --hidden 1000000000", "--hidden"),
        ("train-mcr --layers 1000000x3", "--layers"),
        ("train-mcr --layers 8x999 --padding same", "--layers"),
        ("train-mcr --layers" + " 8x1" * 65, "--layers"),
        ("train-mcr --layers 8192x31 8192x31 --padding same", "Lower --layers"),
        ("train-mcr --size 512 --batch-size 100000", "Lower --batch-size, --size"),
        ("train-mcr --size 256 --hidden 0 --features 60000", "Lower --features or --size"),
        ("train-mcr --size 200 --batch-size 2000", "Lower --batch-size, --size"),
        ("train-mcr --steps 1000000000", "--steps"),
        ("train-mcr --epochs 1e30", "--epochs"),
        ("train-mcr --epochs 1e7", "--epochs makes"),
        ("train-mcr --coordinator 127.0.0.1:1 --processes 2 --process-id 2", "--process-id"),
        ("train-siamese --layers 4x3p --batch-size 100000", "Lower --batch-size."),
        ("train-siamese --examples 100000", "--examples"),
        ("train-siamese --loss soft-hgr --examples 64", "--examples"),
        ("train-siamese --loss pair --pairs 10000000000", "--pairs"),
        ("train-siamese --loss pair --pairs 10000000 --copies 999", "--copies"),
        ("eval-oneshot --shots 1000 --trials 200000", "--shots"),
    ],
    ids=lambda value: value[:50],
)
def test_enormous_settings_are_refused_by_name(fewshot, monkeypatch, arguments, flag):
    monkeypatch.setattr(backend, "memory_each", lambda: 2 * 2**30)
    done = fewshot(arguments, "--dataset digits")
    assert done.status and flag in " ".join(done.err.split())
    assert not os.listdir()  # noqa: PTH208


def test_the_recipes_fit_a_small_machine_even_with_thousands_of_classes():
    wide = recipes.MCR["best"].updated(features=4096, hidden=4096)
    for recipe in (*recipes.MCR.values(), *recipes.SIAMESE.values(), wide):
        memory.require(recipe, 2 * 2**30, 1, 4000)


def test_the_estimate_counts_the_weights_that_the_encoder_has():
    recipe = recipes.SIAMESE["koch"].updated(batch_size=2)
    shapes = jax.eval_shape(
        Encoder(recipe.architecture).init, jax.random.key(0), jax.numpy.zeros((1, 105, 105, 1))
    )
    weights = 16 * sum(leaf.size for leaf in jax.tree.leaves(shapes))
    memory.require(recipe, 1.05 * weights)
    with pytest.raises(FewshotError, match="--features"):
        memory.require(recipe, weights)


@pytest.mark.parametrize(
    "error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")]
)
def test_running_out_of_memory_is_a_message(fewshot, glyphs, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(loop, "_start", fail)
    done = fewshot("train-mcr --framing pixels --dataset", glyphs, TINY)
    assert done.status == 1 and "--batch-size" in done.err and not list(Path().iterdir())


@pytest.mark.parametrize("out", [None, Path("new/deep/run")])
def test_a_run_keeps_its_folder_only_once_it_has_something(out):
    for kept in (False, True):
        with (
            contextlib.suppress(ZeroDivisionError),
            open_run({"command": "train"}, RunOptions(out)) as run,
        ):
            run.log("stage", 1, {"loss": 1.0})
            (run.folder / "checkpoints/stage" / ("1" if kept else "1.tmp")).mkdir(parents=True)
            raise ZeroDivisionError
        assert bool(list(Path().iterdir())) == kept


def test_a_killed_start_blocks_nothing_and_a_strangers_files_stay():
    with open_run({"command": "train", "size": 512}, RunOptions(Path("run"))) as run:
        run.log("stage", 1, {"loss": 1.0})
    with open_run({"command": "train", "size": 28}, RunOptions(Path("run"))) as run:
        assert not run.metrics() and support.read_json("run/config.json")["size"] == 28
    Path("run/config.json").write_text('{"mine": 1}')
    with (
        pytest.raises(FewshotError, match="not empty"),
        open_run({"command": "train"}, RunOptions(Path("run"))),
    ):
        pass
    assert support.read_json("run/config.json") == {"mine": 1}


def test_a_write_clears_what_killed_ones_left_but_not_one_in_progress(monkeypatch):
    support.python(
        "import os, pathlib; from fewshot_jax._runtime import storage\n"
        "os.fsync = lambda _: os._exit(0)\n"
        "storage.write_atomically(pathlib.Path('killed'), b'half')"
    )
    assert list(Path().glob(".*.saving/*"))
    Path("download.partial").touch()

    def write_meanwhile(_):
        monkeypatch.setattr(os, "fsync", lambda _: None)
        storage.write_atomically(Path("inner"), b"2")

    monkeypatch.setattr(os, "fsync", write_meanwhile)
    storage.write_atomically(Path("outer"), b"1")
    assert {path.name for path in Path().iterdir()} == {"download.partial", "inner", "outer"}
    assert Path("outer").read_bytes() == b"1"


def test_a_failed_accelerator_is_reported_and_an_unwritable_cache_is_not(monkeypatch):
    Path("jax_plugins").mkdir()
    Path("jax_plugins/broken.py").write_text("def initialize(): raise RuntimeError('no cuInit')")
    Path("file").touch()
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    said = support.python(
        "import sys; sys.stderr = sys.stdout\n"
        "from fewshot_jax.cli import process; process.configure()\n"
        "import jax; print('result', jax.jit(lambda x: x + 1)(1))",
        XDG_CACHE_HOME=str(Path("file").resolve()),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    assert "no cuInit" in said and "result 2" in said and "NotADirectory" not in said
