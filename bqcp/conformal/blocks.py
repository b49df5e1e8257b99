"""Row blocks, so that temporary arrays stay in the processor's cache however many rows there are."""

from collections.abc import Iterator

_CELLS = 1 << 16  # half a megabyte of float64


def row_blocks(rows: int, width: int = 1, cells: int = _CELLS) -> Iterator[slice]:
    """Consecutive slices over `rows` rows that each need `width` numbers, with about `cells` in a block."""
    step = max(1, cells // max(width, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
