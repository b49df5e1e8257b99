import numpy as np
import pytest

from bqcp import ConformalRegressor


@pytest.fixture
def intervals():
    def run(y, batch, storage=None):
        """The first 600 rows calibrate. A stream with storage is opened anew for each batch."""
        predictor, found = ConformalRegressor("precomputed").conformalize(np.zeros(600), y[:600]), []
        stream = predictor.stream(storage)
        for labels in y[600:].reshape(-1, batch):
            stream = predictor.stream(storage) if storage else stream
            found.append(stream.predict_interval(np.zeros(batch)))
            stream.update(labels)
        return np.concatenate(found)

    return run
