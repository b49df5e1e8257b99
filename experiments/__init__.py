"""Scripts that measure every figure in the docs. Run one as `python -m experiments.NAME --help`."""
