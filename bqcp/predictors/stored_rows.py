"""A few of the user's rows as plain data, and back in the container that they came in. No pickle is used."""

import sys
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse


def rows_to_state(rows: Any) -> Any:
    """Raises TypeError or ValueError for rows that hold more than numbers, text, times and arrays."""
    if isinstance(rows, np.generic) and rows.dtype.kind in "biufU":
        return rows.item()
    if rows is None or isinstance(rows, bool | int | float | str | bytes):
        return rows
    if isinstance(rows, np.ndarray) and not rows.dtype.hasobject:
        return np.asarray(rows)
    if isinstance(rows, np.ndarray):
        return {"kind": "objects", "shape": rows.shape, "items": [rows_to_state(item) for item in rows.flat]}
    if isinstance(rows, list | tuple):
        return {
            "kind": "list" if isinstance(rows, list) else "tuple",
            "items": list(map(rows_to_state, rows)),
        }
    if isinstance(rows, dict):
        return {"kind": "dict", "items": [list(map(rows_to_state, pair)) for pair in rows.items()]}
    if sparse.issparse(rows):
        matrix = rows.tocsr()
        arrays = [matrix.data, matrix.indices, matrix.indptr]
        return {"kind": "sparse", "shape": matrix.shape, "items": arrays, "matrix": sparse.isspmatrix(rows)}
    if _is_instance(rows, "torch", "Tensor"):
        if str(rows.dtype) == "torch.bfloat16":  # which NumPy lacks
            return {"kind": "bfloat16", "items": rows_to_state(rows.float())}
        return {"kind": "tensor", "items": rows.detach().cpu().numpy()}
    if isinstance(rows, pd.Series):
        return {
            "kind": "series",
            "name": rows_to_state(rows.name),
            "items": rows_to_state(rows.to_frame("x")),
        }
    if isinstance(rows, pd.DataFrame):
        return _frame_to_state(rows)
    if _is_instance(rows, "polars", "DataFrame"):
        return {"kind": "polars", "items": _to_bytes(rows.to_arrow())}
    if isinstance(rows, pa.Table):
        return {"kind": "arrow", "items": _to_bytes(rows)}
    raise TypeError(f"a {type(rows).__name__} cannot be stored as plain data")


def rows_from_state(state: Any) -> Any:
    match state:
        case {"kind": "objects", "shape": shape, "items": items}:
            return np.fromiter(map(rows_from_state, items), dtype=object).reshape(shape)
        case {"kind": "list", "items": items}:
            return list(map(rows_from_state, items))
        case {"kind": "tuple", "items": items}:
            return tuple(map(rows_from_state, items))
        case {"kind": "dict", "items": items}:
            return {rows_from_state(key): rows_from_state(value) for key, value in items}
        case {"kind": "sparse", "shape": shape, "items": arrays, "matrix": is_matrix}:
            return (sparse.csr_matrix if is_matrix else sparse.csr_array)(tuple(arrays), shape=tuple(shape))
        case {"kind": "tensor", "items": array}:
            return import_module("torch").tensor(array)
        case {"kind": "bfloat16", "items": tensor}:
            return rows_from_state(tensor).bfloat16()
        case {"kind": "series", "name": name, "items": frame}:
            return rows_from_state(frame)["x"].rename(rows_from_state(name))
        case {"kind": "frame"}:
            return _frame_from_state(state)
        case {"kind": "polars", "items": data}:
            return import_module("polars").from_arrow(_from_bytes(data))
        case {"kind": "arrow", "items": data}:
            return _from_bytes(data)
    return state


def _frame_to_state(frame: pd.DataFrame) -> dict[str, Any]:
    """Arrow keeps the index and typed columns. Columns of objects may mix types, and go item by item."""
    numbered = frame.set_axis([str(position) for position in range(frame.shape[1])], axis=1)
    objects = {name: column.to_numpy() for name, column in numbered.items() if column.dtype == object}
    mixed = {}
    for name, values in objects.items():
        if not pd.api.types.infer_dtype(values).startswith(("date", "time", "decimal")):
            mixed[name] = rows_to_state(np.where([value is pd.NA for value in values], None, values))
    typed = pa.Table.from_pandas(numbered.assign(**dict.fromkeys(mixed, 0)), preserve_index=True)
    return {"kind": "frame", "names": rows_to_state(list(frame)), "typed": _to_bytes(typed), "objects": mixed}


def _frame_from_state(state: dict[str, Any]) -> pd.DataFrame:
    frame = _from_bytes(state["typed"]).to_pandas()
    for name, values in state["objects"].items():
        frame[name] = pd.Series(rows_from_state(values), index=frame.index, dtype=object)
    return frame.set_axis(rows_from_state(state["names"]), axis=1)


def _to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def _from_bytes(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def _is_instance(rows: Any, library: str, name: str) -> bool:
    """An object of a library's type exists only once the library is loaded, so this never loads one."""
    return library in sys.modules and isinstance(rows, getattr(sys.modules[library], name))
