"""Fits the network that the package ships: `python -m experiments.gallery_rule`."""

import numpy as np

from experiments.gallery_rule import fitting, sources
from fewshot_jax.open_set import confidence


def main() -> None:
    weights = fitting.fit(sources.real(), sources.synthetic())
    np.savez(confidence.SHIPPED, allow_pickle=False, **weights)


if __name__ == "__main__":
    main()
