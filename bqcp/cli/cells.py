from bqcp.tables.spelling import fold  # noqa: F401  # TRANSITIONAL
