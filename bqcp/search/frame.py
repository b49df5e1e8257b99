"""A study's trials as a table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bqcp.search.space import Choice, Integer, Space
from bqcp.search.trials import Trial

if TYPE_CHECKING:
    import pandas as pd


def trials_frame(trials: Sequence[Trial], space: Space) -> "pd.DataFrame":
    """See `Study.to_frame`."""
    import pandas as pd

    def spread(name: str, values: Sequence[ArrayLike | None]) -> pd.DataFrame:
        """One column for single numbers, and numbered columns for several."""
        table = pd.DataFrame([{} if value is None else dict(enumerate(np.ravel(value))) for value in values])
        if table.shape[1] > 1:
            return table.add_prefix(f"{name}_")
        return table.reindex(columns=[0]).set_axis([name], axis=1)

    def knob_column(name: str) -> pd.Series:
        knob = space.knobs[name]
        dtype = object if isinstance(knob, Choice) else "Int64" if isinstance(knob, Integer) else float
        return pd.Series(
            [trial.params.get(name, np.nan) for trial in trials], dtype=dtype, name=f"param_{name}"
        )

    columns = [
        pd.Series([trial.state for trial in trials], dtype=object, name="state"),
        spread("size", [trial.size for trial in trials]),
        spread("risk", [trial.risk for trial in trials]),
        *map(knob_column, space.names),
        spread("theta", [trial.theta for trial in trials]),
        pd.Series([trial.error for trial in trials], dtype=object, name="error"),
    ]
    return pd.concat(columns, axis=1).rename_axis("number")
