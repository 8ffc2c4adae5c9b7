"""The one place that asks what the devices are."""

import functools
from pathlib import Path
from typing import Literal

import jax

Precision = Literal["fastest", "float32", "bfloat16", "int8"]


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def fastest_type() -> str:
    """The narrowest type that the devices multiply themselves. Any other is slower than float32."""
    if is_cpu():
        info = Path("/proc/cpuinfo")
        return "int8" if info.exists() and "avx512_bf16" in info.read_text() else "float32"
    # NVIDIA's have it from compute capability 8, AMD's from gfx908, and every TPU has it.
    capability = str(getattr(jax.devices()[0], "compute_capability", ""))
    native = not capability.startswith(("5.", "6.", "7.", "gfx900", "gfx906", "gfx10"))
    return "bfloat16" if native else "float32"


def description() -> str:
    used = jax.devices()
    kind = "" if is_cpu() else f" ({used[0].device_kind})"
    return f"{len(used)} {jax.default_backend()} device(s){kind}"


def memory_each() -> int:
    """The bytes that one device can hold. A CPU's devices share the machine's."""
    import psutil

    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return psutil.virtual_memory().total // jax.local_device_count()
