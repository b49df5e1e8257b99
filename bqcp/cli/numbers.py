from bqcp.tables.text import TextColumn as Numerals  # noqa: F401  # TRANSITIONAL
