"""The error for problems that the user can mend."""

from collections.abc import Iterator


class FewshotError(ValueError):
    """Bad input, settings or files. The message names the cause; the command line prints it."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, then each one that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__
