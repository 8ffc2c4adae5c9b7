"""The error for problems that the user can mend."""


class FewshotError(ValueError):
    """Bad input, settings or files. The message names the cause; the command line prints it."""
