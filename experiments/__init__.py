"""One file a published result. `python -m experiments` runs them and writes the docs."""
