"""The shipped encoder's own figures, for its model card."""

from functools import partial

from experiments import dependence
from experiments.lab import Lab, Outputs
from experiments.oneshot import measures
from fewshot_jax import load_model
from fewshot_jax.reporting.plots import line_plot, ways_panels
from fewshot_jax.reporting.tables import oneshot_tables


def build(lab: Lab) -> Outputs:
    model = load_model()
    code = partial(dependence.source, "evaluation/*.py", "open_set/*.py", "data/images/ink.py")
    if not (
        found := lab.stored("shipped", model.fingerprint, lambda: measures.evaluation(model), code)
    ):
        return {}
    names = ("official", "splits", "ways", "unknown")
    tables: Outputs = {
        f"shipped-{name}": table for name, table in zip(names, oneshot_tables(found), strict=True)
    }
    return tables | {"shipped-ways-plot": line_plot(ways_panels(found["by_ways"]))}
