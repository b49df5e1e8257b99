"""Blocks of rows, which bound the memory that a built-in model needs to predict."""


def row_slices(count: int, size: int) -> list[slice]:
    """Slices of `size` rows that cover `count` rows. No rows give one empty slice, to keep shapes."""
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]
