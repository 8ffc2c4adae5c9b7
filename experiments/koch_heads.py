"""The L1 head against the L2 head, by SGD against Adam."""

from experiments import koch, measures
from experiments.lab import Lab, Outputs, accuracy
from fewshot_jax.reporting.tables import Table

REPLICATION = {
    ("l1", "sgd"): "72 / 86",
    ("l1", "adam"): "63 / 78",
    ("l2", "sgd"): "78 / 91",
    ("l2", "adam"): "71 / 82",
}


def build(lab: Lab) -> Outputs:
    rows = []
    for (head, optimizer), theirs in REPLICATION.items():
        rate = {"learning_rate": 3e-4} if optimizer == "adam" and lab.scale == "small" else {}
        recipe = koch.recipe(lab, head=head, optimizer=optimizer, **rate)
        runs = lab.seeds(
            f"koch-{lab.scale}-{head}-{optimizer}",
            1,
            recipe,
            "omniglot",
            measures.on_test_alphabets,
        )
        ours = [
            accuracy(runs, f"eval10 {protocol}") for protocol in ("within-alphabet", "unstructured")
        ]
        rows.append(
            [head.upper(), optimizer, f"{recipe.optimization.learning_rate:g}", *ours, theirs]
        )
    header = ["head", "optimiser", "rate", "within-alphabet", "unstructured", "the replication"]
    return {
        f"koch-{lab.scale}-heads": Table(
            "", header, rows, f"{koch.note(lab)} 20-way on eval10, %. No augmentation."
        )
    }
