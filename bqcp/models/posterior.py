from bqcp.models.pyro.posterior import PyroPosterior  # noqa: F401  # TRANSITIONAL
