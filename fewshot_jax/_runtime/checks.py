"""Chex's checks, as errors that say what to change."""

import contextlib
from collections.abc import Callable, Iterator

from fewshot_jax.errors import FewshotError


@contextlib.contextmanager
def explained(message: Callable[[], str], error: type[Exception] = FewshotError) -> Iterator[None]:
    """Raise `error` with this message if a Chex assertion in the block fails."""
    try:
        yield
    except AssertionError:
        raise error(message()) from None
