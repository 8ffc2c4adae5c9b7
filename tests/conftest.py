import gc
import os
import socket

# Before JAX starts: every test in this process runs on four devices.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_PLATFORMS"] = os.environ.get("FEWSHOT_TEST_PLATFORM", "cpu")
os.environ["FEWSHOT_CACHE_MB"] = "0"  # A test that embeds twice then compares two real runs.
# The models here are tiny, so compiling takes longer than running, in child processes too.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# Each test process has a core. NumPy's threads would spin while they wait for the other's.
os.environ["OMP_NUM_THREADS"] = "1"
if not os.environ.get("FEWSHOT_TEST_BACKBONE"):
    os.environ["HF_HUB_OFFLINE"] = "1"

import jax
import numpy as np
import pytest
from hypothesis import settings

from tests import support

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
gc.set_threshold(50_000)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=12, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_caches_and_no_network(tmp_path_factory):
    """Downloads go to a loopback port that this process holds and never answers on."""
    folder = tmp_path_factory.mktemp("caches")
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("FEWSHOT_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("FEWSHOT_CACHE_DIR", str(folder / "embeddings"))
        patch.setenv("TFDS_DATA_DIR", str(folder / "data"))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder / "compiled"))
        jax.config.update("jax_compilation_cache_dir", str(folder / "compiled here"))
        yield


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def glyphs(tmp_path_factory):
    """An .npz of 12 classes of 10 drawings."""
    path = tmp_path_factory.mktemp("glyphs") / "glyphs.npz"
    images = [
        np.asarray(support.glyph(c, hand, side=48, pen=2)) for c in range(12) for hand in range(10)
    ]
    np.savez(path, images=images, labels=[f"glyph {c}" for c in range(12) for _ in range(10)])
    return path


@pytest.fixture
def compiled_as_for_users(monkeypatch):
    """For child processes that spend longer running than compiling."""
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """Call it, and the CPU's devices are given the programs that a GPU would be."""
    from fewshot_jax._runtime import backend
    from fewshot_jax.embedding import batches
    from fewshot_jax.training import task

    def forget_programs():
        task._compile_once.cache_clear()
        batches.embed_pixels.clear_cache()

    def switch():
        monkeypatch.setattr(backend, "is_cpu", lambda: False)
        forget_programs()

    yield switch
    forget_programs()


@pytest.fixture
def fewshot(capsys):
    """Runs a command in this process, and returns its status, stdout and stderr."""
    from fewshot_jax import cli

    def run(*arguments):
        capsys.readouterr()
        try:
            status = cli.run(support.words(*arguments))
        except SystemExit as exit:
            status = exit.code
        return support.Finished(status, *capsys.readouterr())

    return run
