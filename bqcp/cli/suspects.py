import warnings

import pandas as pd

from bqcp.cli.labelled import Labelled
from bqcp.tables.suspects import find_suspects


def warn_of_suspects(data: Labelled, *, features: bool) -> None:  # TRANSITIONAL
    y = pd.Series(data.y, name=data.layout.target)
    for message in find_suspects(
        data.X, y, data.task, features=features, clustered=data.clusters is not None
    ):
        warnings.warn(message, stacklevel=1)
