"""The error for problems that the user can mend."""

from collections.abc import Iterator


class FewshotError(ValueError):
    """Bad input, settings or files. The message names the cause; the command line prints it."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, then each one that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def why_download_failed(error: BaseException) -> str:
    """The cause in plain words. HTTP clients wrap most causes in one general error."""
    refused = "access is refused, or the name is misspelled"
    meanings = {401: refused, 403: refused, 404: "there is no such file"}
    for cause in causes(error):
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return f"HTTP {status}: {meanings.get(status, 'the server failed')}"
        if isinstance(cause, OSError) and cause.strerror:
            return f"{cause.strerror}: {cause.filename}" if cause.filename else cause.strerror
    return str(cause) or type(cause).__name__
