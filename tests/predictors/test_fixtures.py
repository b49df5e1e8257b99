"""Predictors that earlier versions saved still load, and give the sets that they gave then."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bqcp import ConformalClassifier, load

FIXTURES = Path(__file__).parent.parent / "fixtures"
CASES = [
    pytest.param(path.parent / name, case, id=f"{path.parent.name}/{name}")
    for path in sorted(FIXTURES.glob("predictors-*/expected.json"))
    for name, case in json.loads(path.read_text()).items()
]


@pytest.mark.parametrize("folder, case", CASES)
def test_a_saved_predictor_gives_its_sets_and_can_be_saved_again(folder, case, tmp_path):
    load(folder).save(tmp_path)
    for predictor in (load(folder), load(tmp_path)):
        sets = predictor.predict_set(pd.DataFrame(case["X"]), **case["options"])
        for found, expected in zip(sets, case["sets"], strict=True):
            if isinstance(predictor, ConformalClassifier):
                assert found == expected
            else:
                np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_saved_report_is_restored():
    predictor = load(FIXTURES / "predictors-1" / "tuned")
    assert predictor.report.threshold == predictor.threshold_
    assert predictor.report.tuning_rows + predictor.report.calibration_rows == 90
