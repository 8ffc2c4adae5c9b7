"""Orbax checkpoints of plain host arrays, so that any number of devices can open them."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from fewshot_jax._runtime import storage
from fewshot_jax.errors import FewshotError


def _named(tree: Any) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(p, simple=True, separator="-"): np.asarray(x) for p, x in leaves}


def _manager(folder: Path) -> Any:
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
        max_to_keep=2,
        create=False,
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
        multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
    )
    return ocp.CheckpointManager(folder.resolve(), options=options)


def save(folder: Path, step: int, tree: Any) -> None:
    import orbax.checkpoint as ocp

    arrays = _named(tree)
    about = {"format_version": storage.FORMAT_VERSION, "sha256": storage.digest(step, arrays)}
    items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), about=ocp.args.JsonSave(about))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _manager(folder) as manager:
            manager.save(step, args=items, force=True)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        cause = str(error).partition(" [")[0]
        raise FewshotError(
            f"The checkpoint of step {step} could not be written to {folder} ({cause}). "
            "Earlier ones are intact: free some disk space, then resume."
        ) from error


def latest(folder: Path) -> int:
    """The step of the newest whole checkpoint, or 0. Orbax names a folder only once it is whole."""
    return max((int(path.name) for path in folder.glob("*") if path.name.isdigit()), default=0)


def restore(folder: Path, step: int, like: Any) -> Any:
    """The checkpoint of `step`, in the structure of `like`."""
    import orbax.checkpoint as ocp

    path = folder / str(step)
    try:
        with _manager(folder) as manager:
            about = manager.restore(
                step, args=ocp.args.Composite(about=ocp.args.JsonRestore())
            ).about
            storage.require_known_version(about["format_version"], path)
            arrays = manager.restore(
                step, args=ocp.args.Composite(arrays=ocp.args.PyTreeRestore())
            ).arrays
        arrays = {name: np.asarray(array) for name, array in arrays.items()}
        if storage.digest(step, arrays) != about["sha256"]:
            raise ValueError("its checksum does not match")
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in _named(like)])
    except FewshotError:
        raise
    except Exception as error:  # Orbax raises a bare Exception for unreadable arrays.
        raise FewshotError(
            f"The checkpoint {path} is damaged ({str(error).partition(chr(10))[0][:120]}). "
            "Delete that folder, and resuming goes on from the one before it."
        ) from error
