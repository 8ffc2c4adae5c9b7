"""What has become of a gallery's examples, once it has been made to match its source."""

from collections import defaultdict
from typing import NamedTuple, Self

from fewshot_jax.gallery.examples import Examples, Label


def _pairs(before: Examples, after: Examples) -> dict[int, int]:
    """From old rows to new ones: the same content in its class, or in any; then the same file."""

    def keys(examples: Examples) -> list[list[object]]:
        paths = [bytes(each) if each.any() else object() for each in examples.columns["sources"]]
        held = zip(map(str, examples.labels), examples.contents, strict=True)
        return [list(held), list(examples.contents), list(paths)]

    pairs: dict[int, int] = {}
    for old_keys, new_keys in zip(keys(before), keys(after), strict=True):
        taken = set(pairs.values())
        free = {key: row for row, key in enumerate(new_keys) if row not in taken}
        for row, key in enumerate(old_keys):
            if row not in pairs and key in free:
                pairs[row] = free.pop(key)
    return pairs


class Changes(NamedTuple):
    """What `Gallery.sync` did. Examples go by their names."""

    renamed: dict[Label, Label]  # classes, from the old name to the new
    moved: dict[str, str]  # examples with a new class or file name, apart from those renamings
    changed: list[str]  # the same file, with another image
    added: list[str]
    removed: list[str]

    @classmethod
    def between(cls, before: Examples, after: Examples) -> Self:
        pairs, heirs = _pairs(before, after), defaultdict(list)
        for old, new in pairs.items():
            heirs[before.labels[old]].append(after.labels[new])
        # A class is renamed if it is gone, and most of what is left of it is in a new class.
        renamed = {
            label: heir
            for label, found in heirs.items()
            if label not in after.classes
            and (heir := max(dict.fromkeys(found), key=found.count)) not in before.classes
        }
        expected = before.renamed(renamed).names
        moved, changed, kept = {}, [], set(pairs.values())
        for old, new in sorted(pairs.items()):
            if expected[old] != after.names[new]:
                moved[before.names[old]] = after.names[new]
            if before.contents[old] != after.contents[new]:
                changed.append(after.names[new])
        added = [name for row, name in enumerate(after.names) if row not in kept]
        removed = [name for row, name in enumerate(before.names) if row not in pairs]
        return cls(renamed, moved, changed, added, removed)
