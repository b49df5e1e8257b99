from bqcp.models.torch_state import LOCK, seeded  # noqa: F401  # TRANSITIONAL
