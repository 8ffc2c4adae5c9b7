"""From a command's arguments to its dataclass of flags."""

from typing import Any, TypeVar

import tyro

Flags = TypeVar("Flags")


def parse(kind: type[Flags], command: str, arguments: list[str], **options: Any) -> Flags:
    config = (tyro.conf.OmitArgPrefixes, tyro.conf.AvoidSubcommands, tyro.conf.DisallowNone)
    return tyro.cli(kind, prog=f"fewshot {command}", args=arguments, config=config, **options)
