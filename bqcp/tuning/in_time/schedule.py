"""The `time` and `delay` arguments of `tune`, as whole steps of time."""

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from bqcp.checks import name_rows, to_numpy
from bqcp.tables.labels import as_labels
from bqcp.tables.spelling import quote
from bqcp.tables.text import parse_dates, possible_orders, to_utc

ISSUED, LABELLED = 0, 1  # the columns of a schedule


def check_schedule(time: ArrayLike, delay: ArrayLike, count: int) -> np.ndarray:
    """(n, 2) the step at which each row is predicted, and the first step at which its label is known.

    The steps number the different times from 0.
    """
    if isinstance(time, str):
        raise ValueError(f"time must hold one time a row, such as X[{time!r}]")
    steps = np.unique(_orderable(time, count), return_inverse=True)[1]
    delays = to_numpy(delay)
    if delays.dtype.kind not in "iu" or delays.shape not in ((), (count,)) or (delays < 0).any():
        raise ValueError(
            "delay must be a whole number of steps of time, at least 0, or one such number a row; a step "
            "leads from one time in `time` to the next"
        )
    return np.column_stack([steps, steps + 1 + np.minimum(delays, count).astype(np.int64)])


def _orderable(time: ArrayLike, count: int) -> np.ndarray:
    dtype = getattr(time, "dtype", None)
    values = pd.Series(as_labels("time", time, count)).infer_objects()
    if (missing := values.isna().to_numpy()).any():
        raise ValueError(f"time is missing in {name_rows(missing)}, so the rows cannot be put in order")
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        return pd.Categorical(values, dtype=dtype).codes
    if values.dtype.kind in "iufm":
        return values.to_numpy()
    if isinstance(values.dtype, pd.PeriodDtype):
        return values.array.asi8
    kind = pd.api.types.infer_dtype(values)
    if kind not in ("string", "date", "datetime", "datetime64"):
        raise ValueError(f"time must hold either dates or numbers, to put the rows in order; it is {kind}")
    if values.dtype.kind == "M":
        return pd.DatetimeIndex(values).asi8
    dates = _parse(values) if kind == "string" else to_utc(values)
    if (bad := np.isnat(dates)).any():
        raise ValueError(
            f"time is {quote(str(values[bad].iloc[0]))} in {name_rows(bad)}, which is not a date, so the "
            "rows cannot be put in order; write dates like 2024-01-31, or give numbers"
        )
    return dates


def _parse(values: pd.Series) -> np.ndarray:
    text = pa.array(values.str.strip().tolist(), pa.string())
    orders = possible_orders(text)
    if len(orders) > 1:
        raise ValueError(
            f"time has dates such as {quote(values.iloc[0])}, in which the day and the month cannot be told "
            "apart, so the rows cannot be put in order; convert them with pandas.to_datetime and a format"
        )
    return parse_dates(text, orders[0])
