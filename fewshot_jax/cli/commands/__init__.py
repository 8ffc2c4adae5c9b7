"""A file a command: its flags, whose docstrings are the `--help` text, and its `run`.

Each imports what it needs only once its flags have parsed.
"""
