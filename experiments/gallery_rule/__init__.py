"""The network behind `known` and `confidence`: simulated galleries, and its fit to them."""
