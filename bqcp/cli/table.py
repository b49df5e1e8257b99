from bqcp.tables.table import Table, read_table  # noqa: F401  # TRANSITIONAL
