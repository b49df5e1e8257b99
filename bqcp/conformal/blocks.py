"""Row blocks, so that temporary arrays stay in the processor's cache however many rows there are."""

from collections.abc import Iterator

_CELLS = 1 << 16


def row_blocks(rows: int, width: int = 1) -> Iterator[slice]:
    """Consecutive slices over `rows` rows that each need `width` numbers of working space."""
    step = max(1, _CELLS // max(width, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
