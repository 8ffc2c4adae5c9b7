"""tensorflow-datasets: the built-in builders, their archives, and reading records."""
