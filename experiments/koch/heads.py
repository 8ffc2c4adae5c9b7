"""The L1 head against the L2 head, by SGD against Adam."""

from experiments import koch
from experiments.lab import Lab, Outputs, accuracy
from fewshot_jax.reporting.tables import Table

ADAM_RATE = 1e-3
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam"}
REPLICATION = {
    ("l1", "sgd"): "72 / 86",
    ("l1", "adam"): "63 / 78",
    ("l2", "sgd"): "78 / 91",
    ("l2", "adam"): "71 / 82",
}


def build(lab: Lab) -> Outputs:
    rows, seeds = [], 3 if lab.scale == "small" and not lab.smoke else 1
    for (head, optimizer), theirs in REPLICATION.items():
        rate = ADAM_RATE if optimizer == "adam" else koch.recipe(lab).optimization.learning_rate
        changes = {"head": head, "optimizer": optimizer, "learning_rate": rate}
        runs = [
            run
            for seed in range(seeds)
            for run in koch.varied(lab, f"{head}-{optimizer}-seed{seed}", seed=seed, **changes)
        ]
        ours = [accuracy(runs, f"eval10 {kind}") for kind in ("within-alphabet", "unstructured")]
        rows.append([head.upper(), OPTIMIZERS[optimizer], f"{rate:g}", *ours, theirs])
    header = ["head", "optimiser", "rate", "within-alphabet", "unstructured", "the replication"]
    return {
        "koch-heads": Table(
            "", header, rows, f"{koch.note(lab, seeds)} 20-way on eval10, %. No augmentation."
        )
    }
