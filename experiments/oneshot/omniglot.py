"""The one-shot recipes on every protocol."""

from experiments.lab import Lab, Outputs, Record, accuracy
from experiments.oneshot import measures
from fewshot_jax.data.settings import Augmentation
from fewshot_jax.recipes import SIAMESE
from fewshot_jax.reporting.tables import Table

FAST, BEST = SIAMESE["fast"], SIAMESE["best"]
FIVE_ALPHABETS = FAST.updated(composites=4, steps=1500)
PLAIN = FAST.updated(augmentation=Augmentation(), orientations=1, views=1, composites=0, steps=1000)
COLUMNS = (
    "official",
    "official, one view",
    "eval10 within-alphabet",
    "eval10 unstructured",
    "eval20 unstructured",
    "mnist",
)


def runs(lab: Lab) -> dict[str, list[Record]]:
    plan = {
        "`best`": ("best", 2, BEST, "omniglot"),
        "`fast`": ("fast", 3, FAST, "omniglot"),
        "`sprint`": ("sprint", 5, SIAMESE["sprint"], "omniglot"),
        "five alphabets, `small1`": ("small1", 2, FIVE_ALPHABETS, "omniglot-small1"),
        "five alphabets, `small2`": ("small2", 2, FIVE_ALPHABETS, "omniglot-small2"),
        "no augmentation, one view": ("plain", 2, PLAIN, "omniglot"),
    }
    return {
        title: lab.seeds(f"omniglot-{name}", seeds, recipe, data, measures.also_on_digits)
        for title, (name, seeds, recipe, data) in plan.items()
    }


def build(lab: Lab) -> Outputs:
    found = runs(lab)
    rows = [
        [
            title,
            *(accuracy(each, key, digits=2 if "official" in key else 1) for key in COLUMNS),
            f"{each[0]['settings']['steps']:,}" if each else "",
        ]
        for title, each in found.items()
    ]
    header = ["recipe", "official runs", *COLUMNS[1:-1], "MNIST, 10-way", "steps"]
    shots = [
        [
            f"{ways}-way {shots}-shot",
            *(
                accuracy(found["`best`"], f"eval10 {p} {ways}-way {shots}-shot")
                for p in ("within-alphabet", "unstructured")
            ),
        ]
        for ways, shots in ((5, 1), (5, 5), (20, 5))
    ]
    return {
        "omniglot": Table(
            "",
            header,
            rows,
            "20-way one-shot accuracy, %. eval20 contains the validation alphabets.",
        ),
        "omniglot-shots": Table(
            "", ["`best`, eval10, %", "within-alphabet", "unstructured"], shots
        ),
    }
