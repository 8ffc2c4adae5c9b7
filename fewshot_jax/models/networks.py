"""How a saved model names its network and its variables.

A kind of network is a file in this package with a module called `Network`, whose fields are plain
values or settings. A file on disk only ever picks one of those; any other must be supplied.
"""

import dataclasses
import importlib
import pkgutil
import re
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax import traverse_util

from fewshot_jax.errors import FewshotError
from fewshot_jax.models.from_nnx import as_linen

_PACKAGE = "fewshot_jax.models"


def _kind(name: str) -> Any:
    if name not in {each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)])}:
        return None
    return getattr(importlib.import_module(f"{_PACKAGE}.{name}"), "Network", None)


def describe(module: nn.Module) -> dict[str, Any]:
    kind = type(module)
    package, _, name = kind.__module__.rpartition(".")
    if package != _PACKAGE or _kind(name) is not kind:
        return {"name": None, "class": kind.__name__}
    fields = (each.name for each in dataclasses.fields(module))
    values = {key: getattr(module, key) for key in fields if key not in ("parent", "name")}
    plain = {k: vars(v) if dataclasses.is_dataclass(v) else v for k, v in values.items()}
    return {"name": name, "config": plain}


def _restored(value: Any, kind: Any = None) -> Any:
    if isinstance(value, dict):
        return kind(**{key: _restored(each) for key, each in value.items()})
    return tuple(map(_restored, value)) if isinstance(value, list) else value


def build(description: dict[str, Any], supplied: Any = None) -> nn.Module:
    if (name := description["name"]) is None:
        if supplied is None:
            raise FewshotError(
                f"This was made with your own module, {description['class']}. Open it in Python, "
                "and pass that as `module`."
            )
        return as_linen(supplied)
    if (kind := _kind(name)) is None:
        raise FewshotError(f"This release has no network named {name!r}. Upgrade fewshot-jax.")
    types = {each.name: each.type for each in dataclasses.fields(kind)}
    return kind(**{k: _restored(v, types[k]) for k, v in description["config"].items()})


def flattened(variables: dict[str, Any]) -> dict[str, np.ndarray]:
    """Each array under its path, as "params/layers/[0]/kernel". NNX has whole numbers for keys."""
    return {
        "/".join(f"[{key}]" if isinstance(key, int) else key for key in path): np.asarray(array)
        for path, array in traverse_util.flatten_dict(variables).items()
    }


def unflattened(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    def key(text: str) -> str | int:
        return int(text[1:-1]) if re.fullmatch(r"\[\d+\]", text) else text

    paths = {tuple(map(key, name.split("/"))): array for name, array in arrays.items()}
    return traverse_util.unflatten_dict(paths)
