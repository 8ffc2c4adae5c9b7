"""A Flax NNX module as a Linen one, which is the kind that training and models run."""

import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fewshot_jax.models import modes


class FromNNX(nn.Module):
    """Its variables start as those of `original`, and each call runs a copy of that.

    Flax's own bridge takes a class, and would not train a subclass of `nnx.Param`.
    """

    original: Any

    @nn.nowrap
    def copy_with(self, variables: Any) -> Any:
        """A new NNX module that holds these variables, in inference mode."""
        from flax import nnx

        module = nnx.clone(self.original)
        for collection in variables.values():
            nnx.update(module, jax.tree.map(jnp.asarray, collection))
        module.eval()
        return module

    def _store(self, module: Any) -> None:
        from flax import nnx

        not_kept = nnx.RngState, nnx.Intermediate
        params, stats, _, others = nnx.state(
            module, nnx.Param, nnx.BatchStat, not_kept, nnx.Variable
        )
        for collection, state in {"params": params, "batch_stats": stats, "state": others}.items():
            if self.is_mutable_collection(collection):
                for name, value in nnx.to_pure_dict(state).items():
                    self.put_variable(collection, name, value)

    @nn.compact
    def __call__(self, *inputs: Any, train: bool = False, step: Array | None = None) -> Any:
        from flax import nnx

        module = self.copy_with(self.variables)
        modes.set_nnx_mode(module, train)
        # Noise follows from the step's key, so that a checkpoint need not hold random streams.
        tags = sorted({key.tag for _, key in nnx.to_flat_state(nnx.state(module, nnx.RngKey))})
        keys: dict[str, Any] = {tag: self.make_rng() for tag in tags}
        nnx.reseed(module, policy="match_shape", **keys)
        options = modes.switches(module, train)
        options |= modes.offered(module, rngs=nnx.Rngs(self.make_rng()))
        if step is not None:
            options |= modes.offered(module, step=step)
        outputs = module(*inputs, **options)
        # The call that initialises must leave the statistics as they were given.
        self._store(self.original if self.is_initializing() else module)
        return outputs


def as_linen(module: Any) -> Any:
    """A copy of an NNX module, wrapped. Anything else is returned as it is."""
    nnx = sys.modules.get("flax.nnx")  # Whoever made an NNX module has imported this.
    if nnx is None or not isinstance(module, nnx.Module):
        return module
    # It takes the name of the caller's class, since messages show it and it is not one of ours.
    kind = type(module)
    return type(kind.__name__, (FromNNX,), {"__module__": kind.__module__})(nnx.clone(module))
