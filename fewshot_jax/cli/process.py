"""Process-wide settings. They are the command line's business: importing the library sets none."""

import contextlib
import ctypes
import gc
import io
import logging
import os
import platform
import sys
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn

import platformdirs

from fewshot_jax._runtime import cores
from fewshot_jax._runtime.settings import Settings, bounded
from fewshot_jax.errors import FewshotError

_THREAD_HEAP, _M_ARENA_MAX = 2**26, -8
# mallopt's M_MMAP_MAX, M_TRIM_THRESHOLD, M_TOP_PAD and M_MXFAST. The pad is a thread's whole heap,
# which is then never given back. Without the last, small blocks left between freed temporaries
# keep them from being joined and used again.
_ALLOCATOR = {-4: 0, -1: 2**31 - 1, -2: _THREAD_HEAP, 1: 0}
_MADV_HUGEPAGE = 14
_HUGE_PAGE_BYTES = 2**31 - 2**26  # Under the trim threshold, or freeing it would give it back.
# Importing and tracing make many objects that all live on; Python's default scans them too often.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_HEARTBEAT_SECONDS = 30
_MIN_ROWS_A_DEVICE, _MAX_DEVICES, _FOR_WEIGHTS = 16, 16, 2**30
_CHOSEN = "FEWSHOT_CHOSE_CPU_DEVICES"  # tells our own setting from a user's


def _glibc() -> ctypes.CDLL | None:
    found = platform.system() == "Linux" and platform.libc_ver()[0] == "glibc"
    return ctypes.CDLL(None) if found else None


def keep_freed_memory() -> None:
    """Stop glibc from mapping a step's temporaries afresh each time, a page fault a page."""
    if libc := _glibc():
        for option, value in _ALLOCATOR.items():
            libc.mallopt(option, value)
        # The heap's next pages, as yet untouched, become huge ones: 512 times fewer faults.
        libc.valloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(_HUGE_PAGE_BYTES)
        block = ctypes.c_void_p(libc.valloc(size))
        if block:
            libc.madvise(block, size, _MADV_HUGEPAGE)
            libc.free(block)


def cpu_devices(available: int, batch_size: int | None = None, room_for: int = _MAX_DEVICES) -> int:
    """Devices with a few rows each are faster than one that shares out every operation.

    In training, each repeats the work on the weights, so it needs enough rows and `room_for` them.
    In inference, half of the cores are left to decode, and to help the devices out.
    """
    wanted = batch_size // _MIN_ROWS_A_DEVICE if batch_size else min(available, _MAX_DEVICES) // 2
    most = min(max(wanted, 2), available, max(room_for, 1), _MAX_DEVICES)
    # Rows that do not divide are padded, which is work for nothing.
    fitting = (count for count in range(most, most // 2, -1) if not (batch_size or 0) % count)
    return next(fitting, most)


def split_the_cpu(batch_size: int | None = None, room_for: int = _MAX_DEVICES) -> None:
    """Before JAX first runs, unless the user has chosen a number of devices."""
    ours = os.environ.get(_CHOSEN) == os.environ.get("JAX_NUM_CPU_DEVICES")
    if ours and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        count = cpu_devices(cores.count(), batch_size, room_for)
        os.environ[_CHOSEN] = os.environ["JAX_NUM_CPU_DEVICES"] = str(count)
        if "jax" in sys.modules:
            with contextlib.suppress(RuntimeError):  # It has begun, with the devices that it has.
                sys.modules["jax"].config.update("jax_num_cpu_devices", count)


def split_for(recipe: Any) -> None:
    """`split_the_cpu`, for training a network of our own."""
    from fewshot_jax.recipes import memory  # Only training commands wait for the recipes.

    weights, batch = memory.of_weights_and_batch(recipe)
    room_for = int(_FOR_WEIGHTS // weights)
    split_the_cpu(recipe.batch_size, room_for)
    devices = cpu_devices(cores.count(), recipe.batch_size, room_for)
    # Temporaries that outgrow a thread's own heap are mapped afresh each time: share one instead.
    if weights / 4 + batch / devices > 0.6 * _THREAD_HEAP and (libc := _glibc()):
        libc.mallopt(_M_ARENA_MAX, 1)


def _unless_a_late_write(unraisable: Any) -> None:
    """After a failed checkpoint, its other writes report to an event loop that is gone."""
    if "Event loop is closed" not in str(unraisable.exc_value):
        sys.__unraisablehook__(unraisable)


def configure() -> None:
    keep_freed_memory()
    split_the_cpu()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    cache = platformdirs.user_cache_path("fewshot-jax") / "compiled"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    # After each product, NumPy's threads would spin for 2²⁶ cycles on cores that JAX could use.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # An unusable entry of that cache only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    logging.getLogger("absl").disabled = True
    sys.unraisablehook = _unless_a_late_write
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@dataclass(frozen=True)
class Cluster(Settings):
    """Training across hosts. Nothing is contacted unless one of these is given."""

    distributed: bool = False
    """Find the other hosts from the environment of Slurm, Open MPI or a TPU pod."""
    coordinator: str | None = None
    """HOST:PORT of process 0, where no such environment names it."""
    processes: int | None = bounded(None, 1)
    """Number of processes, with --coordinator."""
    process_id: int | None = bounded(None, 0)
    """This one's number, from 0, with --coordinator."""

    def __post_init__(self) -> None:
        super().__post_init__()
        missing = [value is None for value in (self.coordinator, self.processes, self.process_id)]
        if any(missing) and not all(missing):
            raise FewshotError("--coordinator, --processes and --process-id go together.")
        if self.processes and (self.process_id or 0) >= self.processes:
            raise FewshotError(f"--process-id must be below --processes {self.processes}.")


def join(cluster: Cluster) -> None:
    """Connect to the other hosts, if asked to."""
    if cluster == Cluster():
        return
    split_the_cpu(room_for=1)  # Hosts must agree on their devices, whatever their cores.
    import jax

    address = cluster.coordinator
    local = address and address.rpartition(":")[0] in ("localhost", "127.0.0.1", "[::1]")
    try:
        jax.distributed.initialize(
            address,
            cluster.processes,
            cluster.process_id,
            cluster_detection_method="deactivate" if address else None,
            coordinator_bind_address=address if local else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise FewshotError(
            f"Cannot join a cluster ({error}). Where no Slurm, Open MPI or TPU environment "
            "describes one, give --coordinator, --processes and --process-id."
        ) from error


def leave(status: int) -> NoReturn:
    if status and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        # An orderly exit would wait for hosts that are waiting for this one.
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # Or the interpreter collects every object on its way out.
    sys.exit(status)
