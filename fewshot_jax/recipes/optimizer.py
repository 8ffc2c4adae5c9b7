"""From a recipe's settings to an Optax optimiser."""

from collections.abc import Hashable
from typing import Any

import optax

from fewshot_jax import optim
from fewshot_jax.errors import FewshotError
from fewshot_jax.recipes.settings import Optimization


def learning_rate(settings: Optimization, steps: int) -> optax.Schedule:
    if settings.optimizer in ("sgd", "adam"):
        return optim.step_decay(settings.learning_rate, every=settings.period)
    if settings.optimizer == "adadelta":
        return optax.constant_schedule(settings.learning_rate)
    return optim.warmup_and_decay(settings.learning_rate, steps, settings.warmup)


def _encoders_matrices(params: Any) -> Any:
    """What Muon updates. A label table is left out, because it is no linear map."""
    chosen = optim.matrices(params)
    return chosen | {"head": {k: k != "table" and v for k, v in chosen["head"].items()}}


def build_optimizer(
    settings: Optimization, steps: int, axis_name: Hashable | None = None
) -> optax.GradientTransformation:
    """With `axis_name`, updates run under a `pmap` over it, whose devices may share the work."""
    rate, decay = learning_rate(settings, steps), settings.weight_decay
    penalties = {"encoder": settings.conv_penalty, "output": settings.dense_penalty}
    if settings.layerwise and settings.optimizer != "sgd":
        raise FewshotError("--layerwise needs --optimizer sgd.")
    match settings.optimizer:
        case "adadelta":
            return optax.adadelta(rate, rho=0.95, eps=1e-7)
        case "adamw":
            return optax.adamw(
                rate, settings.momentum, 0.99, weight_decay=decay, mask=optim.matrices
            )
        case "muon":
            return optim.muon(
                rate, settings.momentum, decay, mask=_encoders_matrices, axis_name=axis_name
            )
        case "adam":
            each = {name: optim.l2_penalty(strength) for name, strength in penalties.items()}
            adam = optax.adam(rate, settings.momentum, eps=1e-7)
            return optax.chain(optim.per_layer(each, optax.identity()), adam)
        case "sgd":
            default = optim.LayerSettings(settings.learning_rate, settings.momentum)
            layers = {name: default._replace(penalty=value) for name, value in penalties.items()}
            layers |= {name: optim.LayerSettings(*rest) for name, *rest in settings.layerwise}
            return optim.layerwise_sgd(layers, default, every=settings.period)
