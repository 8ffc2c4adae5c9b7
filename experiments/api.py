"""The tables of docs/api.md: every public name, from its signature and its docstring."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import fewshot_jax
from experiments.lab import Lab, Outputs
from fewshot_jax import episodic, losses, mcr, metrics, models, optim
from fewshot_jax.embedding.model import Model
from fewshot_jax.reporting.tables import Table

_ANY_MODEL = "embed", "prepare", "scores", "save", "export"
_CLASSIFIER = "predict", "predict_proba", "known", "export_answers"


def _arguments(thing: Any) -> str:
    """Names alone, with `…` for the optional ones."""
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return ""
    given = inspect.signature(thing).parameters.values()
    given = [each for each in given if each.name not in ("self", "parent", "name")]  # type: ignore[assignment]
    needed = [each.name for each in given if each.default is each.empty]
    return f"({', '.join(needed + ['…'] * (len(needed) < len(given)))})"


def _row(name: str, thing: Any, called: bool = True) -> list[str]:
    if not (text := inspect.getdoc(thing)):
        raise ValueError(f"{name} is public, and has no docstring")
    summary = " ".join(text.partition("\n\n")[0].split()).replace("|", r"\|")
    return [f"`{name}{_arguments(thing) * called}`", summary]


def _with_methods(name: str, thing: Any) -> Iterator[list[str]]:
    yield _row(name, thing)
    if inspect.isclass(thing):
        for own, member in vars(thing).items():
            kinds = property | classmethod | functools.cached_property
            ours = inspect.isfunction(member) or isinstance(member, kinds)
            if ours and not own.startswith("_"):
                yield _row(f"{name}.{own}", getattr(thing, own))


def build(lab: Lab) -> Outputs:
    top = ((name, getattr(fewshot_jax, name)) for name in fewshot_jax.__all__)
    rows = {"top": [r for n, x in top if not inspect.ismodule(x) for r in _with_methods(n, x)]}
    for module in (losses, episodic, metrics, mcr, optim, models):
        short = module.__name__.rpartition(".")[2]
        rows[short] = [_row(name, getattr(module, name)) for name in module.__all__]
    methods = (_row(f".{name}", getattr(Model, name)) for name in _ANY_MODEL + _CLASSIFIER)
    rows["returned"] = [_row("Model", Model, called=False), *methods]
    return {f"api-{name}": Table("", ["name", "is"], each) for name, each in rows.items()}
