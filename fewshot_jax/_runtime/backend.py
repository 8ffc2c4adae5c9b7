"""The one place that asks what the devices are."""

import jax


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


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
