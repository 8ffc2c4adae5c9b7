"""Any network with its weights: embedding arrays with it, and its file."""

import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import chex
import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from fewshot_jax._runtime import storage
from fewshot_jax._runtime.checks import explained
from fewshot_jax.data import images as image_io
from fewshot_jax.data import rows
from fewshot_jax.embedding import batches
from fewshot_jax.errors import FewshotError
from fewshot_jax.models import modes, networks

_BATCH_NUMBERS, _MAX_BATCH = 1 << 18, 1024


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Embedder:
    module: nn.Module
    variables: dict[str, Any]
    # For each leaf of the training inputs: a row's shape, its type, and the range of a sample.
    inputs: Any
    path: Path | None = None
    infer: Any = None  # the module, jitted: for embedders that share one, and so compile once

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def name(self) -> str:
        return str(self.path or f"a {type(self.module).__name__}")

    @staticmethod
    def describe(sample: Any) -> Any:
        """The `inputs` field, from some rows."""

        def leaf(x: np.ndarray) -> dict[str, Any]:
            span = [float(np.real(x).min()), float(np.real(x).max())]
            return {"row shape": list(x.shape[1:]), "type": x.dtype.name, "range": span}

        return jax.tree.map(leaf, sample)

    def _map_inputs(self, function: Any) -> Any:
        return jax.tree.map(
            function,
            self.inputs,
            is_leaf=lambda node: isinstance(node, dict) and "row shape" in node,
        )

    @cached_property
    def _apply(self) -> Any:
        apply = self.infer or jax.jit(partial(modes.infer, self.module))
        weights_on = batches.on_each_device(self.variables)
        return lambda device, batch: apply(weights_on(device), batch)

    def _read_files(self, images: Any) -> np.ndarray:
        """Resized to the training images' shape, and on their scale."""
        single = isinstance(self.inputs, dict) and self.inputs.get("row shape")
        if not single or len(single) < 2 or single[2:] not in ([], [1], [3]):
            raise FewshotError(f"{self.name} was not trained on images: give it arrays.")
        low, high = self.inputs["range"]
        if low < 0 or high > 255:
            raise FewshotError(
                f"{self.name} was trained on values from {low:g} to {high:g}, so the scale of an "
                "image file is unknown. Give it arrays, prepared as in training."
            )
        pixels = []
        for number, item in enumerate(image_io.as_sequence(images)):
            with image_io.naming(item, number):
                pixels.append(image_io.resized(item, single[0], single[1], (*single[2:], 1)[0]))
        scale = np.float32(1 / 255 if high <= 1 else 1)
        return (np.reshape(pixels, (-1, *single)) * scale).astype(self.inputs["type"])

    def embed(self, inputs: Any) -> Any:
        """The module's outputs for arrays like those it trained on, or for image files."""
        if image_io.are_files(inputs):
            inputs = self._read_files(inputs)
        inputs = rows.numeric("inputs", inputs)
        given = jax.tree.leaves(inputs)
        trained = jax.tree.leaves(self._map_inputs(lambda leaf: np.empty((0, *leaf["row shape"]))))
        shapes = [[x.shape[1:] for x in each] for each in (given, trained)]
        # Lengths may differ, as a sequence's do, where the module allows it.
        with explained(lambda: f"Rows have shapes {shapes[0]}, and had {shapes[1]} in training."):
            chex.assert_equal(len(given), len(trained))
            chex.assert_rank(given, [x.ndim for x in trained])
        numbers = sum(int(np.prod(shape)) for shape in shapes[0])
        largest = int(np.clip(_BATCH_NUMBERS // max(numbers, 1), 16, _MAX_BATCH))
        read, sizes = partial(rows.take, inputs), [8, largest, batches.largest_batch(largest)]
        return batches.in_batches(self._apply, read, rows.count(inputs), sizes)

    def no_examples(self) -> storage.Arrays:
        """The columns of an empty gallery."""
        nothing = self.embed(
            self._map_inputs(lambda leaf: np.empty((0, *leaf["row shape"]), leaf["type"]))
        )
        with explained(
            lambda: f"A gallery needs one vector a row, which {self.name} does not give."
        ):
            chex.assert_equal(isinstance(nothing, np.ndarray), True)
            chex.assert_rank(nothing, 2)
        return {"embeddings": nothing.astype(np.float32)}

    def _signature(self) -> np.ndarray:
        """Its outputs on fixed noise, which tell modules apart whose weights have one shape."""
        rng = np.random.default_rng(0)
        noise = self._map_inputs(
            lambda leaf: np.interp(
                rng.random((2, *leaf["row shape"])), (0, 1), leaf["range"]
            ).astype(leaf["type"])
        )
        outputs = jax.tree.leaves(self.embed(noise))
        return np.concatenate([np.ravel(x)[:256] for x in outputs]).astype(np.float32)

    def _arrays(self) -> storage.Arrays:
        flat = traverse_util.flatten_dict(self.variables, sep="/")
        return {name: np.asarray(array) for name, array in flat.items()}

    @cached_property
    def fingerprint(self) -> str:
        return storage.digest(networks.describe(self.module), self._arrays())

    def to_parts(self) -> tuple[dict[str, Any], storage.Arrays]:
        header = {"network": networks.describe(self.module), "inputs": self.inputs}
        return header, self._arrays() | {"signature": self._signature()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights. Your own module is not in the file: pass it to `load_model`."""
        storage.save(Path(path), "model", *self.to_parts())

    @classmethod
    def from_parts(
        cls, header: dict[str, Any], arrays: storage.Arrays, path: Path | None, module: Any
    ) -> Self:
        variables = traverse_util.unflatten_dict(arrays, sep="/")
        expected, module = variables.pop("signature"), networks.build(header["network"], module)
        model = cls(module=module, variables=variables, inputs=header["inputs"], path=path)
        if header["network"]["name"] is None:
            problem = f"{model.name} was made with another {header['network']['class']} than this"
            try:
                found = model._signature()
            except Exception as error:  # The caller's code may fail in any way on other weights.
                raise FewshotError(f"{problem}: {error}") from error
            # Wide enough for an accelerator's rounding.
            tolerance = 0.02 * np.abs(np.nan_to_num(expected)).max()
            if found.shape != expected.shape or (np.abs(found - expected) > tolerance).any():
                raise FewshotError(f"{problem}: the same weights give other outputs.")
        return model
