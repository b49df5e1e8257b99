"""The options, public tables and result tables that every experiment shares."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

DOCS = Path(__file__).parent.parent / "docs"


def options(
    description: str | None, *, repeats: int | None = None, data: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--write", action="store_true", help="put the result tables into the docs")
    if repeats is not None:
        parser.add_argument("--repeats", type=int, default=repeats, help="default: %(default)s")
    if data:
        parser.add_argument("--data", type=Path, required=True, help="folder of public tables")
    return parser


def read_table(folder: Path, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """The features and the target, which is the last column."""
    table = pd.read_csv(folder / f"{name}.csv")
    return table.iloc[:, :-1], table.iloc[:, -1].to_numpy()


def mean_and_error(values: Sequence[float] | np.ndarray, digits: int = 3) -> str:
    values = np.asarray(values, dtype=float)
    error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
    return f"{values.mean():.{digits}f} ± {error:.{digits}f}"


def publish(name: str, rows: Sequence[Mapping[str, Any]], write: bool) -> None:
    """Print a table. With `write`, also put it between `<!-- name -->` and `<!-- end -->` in the docs."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(key, "")) for key in columns] for row in rows)]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    print(f"{name}\n{table}", flush=True)
    if not write:
        return
    block = re.compile(rf"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    pages = [page for page in DOCS.rglob("*.md") if block.search(page.read_text("utf-8"))]
    if len(pages) != 1:
        raise LookupError(f"expected one page with the marker <!-- {name} -->, found {len(pages)}")
    text = block.sub(lambda found: found[1] + table + found[2], pages[0].read_text("utf-8"))
    pages[0].write_text(text, "utf-8")
