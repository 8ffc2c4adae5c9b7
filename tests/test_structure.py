"""The package's imports against the layers in docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fewshot_jax"):
            yield from node.module.split(".")[1:2] or (alias.name for alias in node.names)


def test_imports_point_down_the_documented_layers_without_a_cycle():
    layers = (ROOT / "docs/architecture.md").read_text().partition("## The layers")[2]
    rows = re.findall(r"^\| (`.*?`) \|", layers, re.M)
    depth = {part: row for row, text in enumerate(rows) for part in re.findall(r"`(\w+)", text)}
    needs = {}
    for path in (ROOT / "fewshot_jax").rglob("*.py"):
        part = path.relative_to(ROOT / "fewshot_jax").parts[0].removesuffix(".py")
        if not part.startswith("__"):
            needs.setdefault(part, set()).update(set(imported_parts(path)) - {part})
    assert needs.keys() == depth.keys()
    assert not [(a, b) for a in needs for b in needs[a] if depth[b] < depth[a]]
    graphlib.TopologicalSorter(needs).prepare()


def test_one_file_asks_for_the_backend_and_no_recipe_reaches_the_core():
    texts = {
        str(path.relative_to(ROOT / "fewshot_jax")): path.read_text()
        for path in (ROOT / "fewshot_jax").rglob("*.py")
    }
    assert [name for name in texts if "default_backend" in texts[name]] == ["_runtime/backend.py"]
    core = (name for name in texts if not name.startswith(("cli/", "recipes/")))
    assert not [name for name in core if re.search(r"\brecipe[.,:)]", texts[name])]


def test_nothing_below_the_commands_and_recipes_prints():
    printing = {
        path.relative_to(ROOT / "fewshot_jax").parts[0]
        for path in (ROOT / "fewshot_jax").rglob("*.py")
        if re.search(r"\bprint\(|terminal\.note\(", path.read_text()) and path.stem != "terminal"
    }
    assert printing <= {"cli", "recipes"}


def test_the_page_of_public_names_is_current():
    from experiments import api

    page = (ROOT / "docs/api.md").read_text()
    assert [name for name, table in api.build(None).items() if table.markdown() not in page] == []
