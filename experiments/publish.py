"""Saving figures, and tables between the docs' `<!-- table: NAME -->` and `<!-- end -->`."""

import re
from pathlib import Path

from experiments.lab import Outputs
from fewshot_jax._runtime import storage

ROOT = Path(__file__).parent.parent


def _fill(page: Path, name: str, markdown: str) -> None:
    text = page.read_text()
    marker = rf"(<!-- table: {re.escape(name)} -->\n).*?(<!-- end -->)"
    filled = re.sub(marker, lambda match: f"{match[1]}{markdown}\n{match[2]}", text, flags=re.S)
    if filled != text:
        storage.write_atomically(page, filled.encode())


def publish(outputs: Outputs, elsewhere: Path | None = None) -> None:
    """Into the docs, or as loose files into the folder `elsewhere`."""
    for name, output in outputs.items():
        if isinstance(output, bytes):
            storage.write_atomically((elsewhere or ROOT / "docs/figures") / f"{name}.png", output)
        elif elsewhere:
            storage.write_atomically(elsewhere / f"{name}.md", output.markdown().encode())
        else:
            for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
                _fill(page, name, output.markdown())
