"""Settings are frozen dataclasses whose fields are flags. No `settings.py` imports JAX."""

from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

from fewshot_jax.errors import FewshotError


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def bounded(default: Any, low: float, high: float = 10**9) -> Any:
    """A field whose value, or each of whose values, must lie from `low` to `high`."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Settings:
    """Checks bounds, and treats nested settings as one flat set of names."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is None or "range" not in each.metadata:
                continue
            low, high = each.metadata["range"]
            values = value if isinstance(value, tuple) else (value,)
            if not all(low <= x <= high for x in values):
                span = f"at least {low} and at most {high:,}"
                raise FewshotError(f"{flag(each.name)} must be {span}, not {value}.")

    def flat(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for each in fields(self):
            value = getattr(self, each.name)
            values |= value.flat() if isinstance(value, Settings) else {each.name: value}
        return values

    def updated(self, **changes: Any) -> Self:
        """A copy with these fields changed, at whatever depth each one lives."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        updated = {name: changes.pop(name) for name in own if name in changes}
        for name, value in (own | updated).items():
            if is_dataclass(value) and isinstance(value, Settings):
                inner = {key: changes.pop(key) for key in value.flat() if key in changes}
                updated[name] = value.updated(**inner)
        return replace(self, **updated, **changes)
