import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import bqcp

# The errors are 1, 2, ..., 19, so at 0.9 the threshold is the 18th.
ERRORS = "prediction,y\n" + "".join(f"100,{100 + (-1) ** i * (i * 7 % 19 + 1)}\n" for i in range(19))


@pytest.fixture
def calibrate(run, write, tmp_path):
    def invoke(table, *flags, status=0):
        text = table if isinstance(table, str) else table.to_csv(index=False)
        return run(
            "calibrate", write(text), "--target", "y", "--out", tmp_path / "out", *flags, status=status
        )

    return invoke


@pytest.fixture
def predict(run, write, tmp_path):
    def invoke(table, *flags, status=0):
        text = table if isinstance(table, str) else table.to_csv(index=False)
        return run("predict", tmp_path / "out", write(text, "new.csv"), *flags, status=status)

    return invoke


def sets_of(result):
    return [json.loads(text) for text in pd.read_csv(io.StringIO(result.stdout))["set"]]


def probabilities(rows, classes, seed=0):
    rng = np.random.default_rng(seed)
    table = rng.dirichlet(np.full(len(classes), 0.5), rows)
    y = (table.cumsum(axis=1) < rng.uniform(size=(rows, 1))).sum(axis=1)
    return pd.DataFrame(table, columns=classes), np.array(classes)[y]


def test_predictions_become_intervals_at_the_conformal_rank(calibrate, predict):
    summary = json.loads(calibrate(ERRORS, "--json").stdout)
    assert (summary["threshold"], summary["size"], summary["calibration_rows"]) == (18, 36, 19)
    assert predict("Note;PREDICTION\n=a;0,5\n\n;\nb;-20\n").stdout == (
        'row,size,set,lower,upper\n0,36.0,"[[-17.5, 18.5]]",-17.5,18.5\n1,36.0,"[[-38.0, -2.0]]",-38.0,-2.0\n'
    )
    assert predict("prediction\n").stdout == "row,size,set,lower,upper\n"


def test_too_few_rows_give_unbounded_sets_and_one_plain_warning(calibrate, predict):
    result = calibrate(ERRORS, "--assurance", 0.95, "--json")
    assert json.loads(result.stdout)["threshold"] is None
    (warning,) = (line for line in result.stderr.splitlines() if "29" in line and "Saved" not in line)
    assert warning.startswith("Warning: ") and ".py" not in result.stderr
    assert predict("prediction\n1\n").stdout.splitlines()[1] == '0,inf,"[[null, null]]",-inf,inf'


def test_quantiles_that_stay_crossed_give_an_empty_set(calibrate, predict):
    calibrate("lower,upper,y\n" + "0,10,5\n" * 19)
    assert predict("upper,lower\n1,0\n20,0\n").stdout.splitlines()[1:] == [
        "0,0.0,[],,",
        '1,10.0,"[[5.0, 15.0]]",5.0,15.0',
    ]


def test_a_scale_column_scales_the_width(calibrate, predict):
    calibrate(pd.read_csv(io.StringIO(ERRORS)).assign(scale=2))
    np.testing.assert_allclose(sets_of(predict("prediction,scale\n0,1\n0,3\n")), [[[-9, 9]], [[-27, 27]]])


def test_a_lone_column_is_the_prediction_whatever_its_name(calibrate, predict):
    calibrate(ERRORS.replace("prediction", "fitted"), "--task", "regression")
    assert sets_of(predict("fitted\n0\n")) == [[[-18, 18]]]


def test_groups_get_their_own_thresholds(calibrate, predict):
    table = pd.read_csv(io.StringIO(ERRORS))
    both = pd.concat([table.assign(site=1), table.assign(site=2, y=2 * table.y - 100)])
    assert "in each group" in calibrate(both, "--by", "site").stdout
    result = predict("site,prediction\n2.0,0\n1,0\n3,0\n")
    assert sets_of(result) == [[[-36, 36]], [[-18, 18]], [[None, None]]]
    assert "Warning" in result.stderr
    assert "no column 'site'" in predict("prediction\n0\n", status=2).stderr


def test_each_cluster_counts_once(calibrate):
    table = pd.read_csv(io.StringIO(ERRORS)).assign(patient=range(19))
    summary = json.loads(calibrate(pd.concat([table] * 3), "--cluster", "patient", "--json").stdout)
    assert (summary["calibration_rows"], summary["threshold"]) == (19, 18)


@pytest.mark.parametrize("classes", [["007", "7", "NA"], ["=cmd", 'a,"b"', "é"], [3, 10, -1]])
@pytest.mark.parametrize("per_class", [False, True])
def test_probabilities_give_the_librarys_sets_with_labels_as_typed(calibrate, predict, classes, per_class):
    (P, y), (new, _) = probabilities(200, classes), probabilities(30, classes, seed=1)
    calibrate(P.assign(y=y, id=range(200)), *["--by", "y"] * per_class)
    library = bqcp.ConformalClassifier("precomputed").conformalize(P, y, by="class" if per_class else None)
    assert sets_of(predict(new[classes[::-1]])) == [sorted(labels) for labels in library.predict_set(new)]


@pytest.mark.parametrize("rename", [str.upper, "p_{}".format, ".pred_{}".format, "Prob {}".format])
def test_class_columns_may_have_a_prefix_or_another_case(calibrate, predict, rename):
    P, y = probabilities(100, ["cat", "dog", "bobcat"])
    calibrate(P.assign(y=y))
    expected = predict(P).stdout
    calibrate(P.rename(columns=rename).assign(y=y, prediction=P.idxmax(axis=1)))
    assert predict(P.rename(columns=rename)).stdout == expected


def test_a_class_with_no_rows_keeps_its_column(calibrate, predict):
    P, y = probabilities(200, ["a", "b", "c"])
    assert "taken as classes" in calibrate(P.assign(y=y)[y != "c"]).stderr
    assert sets_of(predict("a,b,c\n0,0,1\n")) == [["c"]]


def test_logits_need_their_flag(calibrate, predict):
    P, y = probabilities(100, ["a", "b", "c"])
    calibrate(P.assign(y=y), "--conformity-score", "aps")
    expected = sets_of(predict(P[:20]))
    assert "--model logits" in calibrate((np.log(P) + 3).assign(y=y), status=2).stderr
    calibrate((np.log(P) + 3).assign(y=y), "--model", "logits", "--conformity-score", "lac")
    from_logits = sets_of(predict(np.log(P[:20])))
    calibrate(P.assign(y=y))
    assert from_logits == sets_of(predict(P[:20])) != expected


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("a,b,y\n.5,.5,a\n.5,.5,c\n", [], "row 1 (line 3), column 'y': 'c' has no column of probabilities"),
        ("a,b,y\n1,2,3.5\n", [], "needs a column named prediction"),
        ("prediction,y\n1,2.5\n,3\n", [], "row 1 (line 3), column 'prediction': the empty cell"),
        ("prediction,y\n", [], "no rows"),
        (ERRORS, ["--confidence", "90"], "did you mean 0.9?"),
        (ERRORS, ["--confidence", "nan"], "between 0 and 1"),
        (ERRORS, ["--by", "y"], "the task is regression"),
        (ERRORS, ["--conformity-score", "normalized"], "scale"),
        (ERRORS, ["--model", "logits"], "no column of logits"),
        (ERRORS, ["--encoding", "nonesuch"], "not a known text encoding"),
    ],
)
def test_bad_input_leaves_the_earlier_result(calibrate, tmp_path, table, flags, message):
    calibrate(ERRORS)
    before = (tmp_path / "out" / "predictor.npz").read_bytes()
    result = calibrate(table, *flags, status=2)
    assert message in result.stderr and result.stdout == ""
    assert (tmp_path / "out" / "predictor.npz").read_bytes() == before


def test_predict_reads_a_predictor_saved_from_python(predict, tmp_path):
    table = pd.read_csv(io.StringIO(ERRORS))
    bqcp.ConformalRegressor("precomputed").conformalize(table.prediction, table.y).save(tmp_path / "out")
    assert sets_of(predict("prediction\n0\n")) == [[[-18, 18]]]
    P, y = probabilities(100, [0, 1])
    bqcp.ConformalClassifier("precomputed").conformalize(P.to_numpy(), y).save(tmp_path / "out")
    assert sets_of(predict("1,0\n1.0,0.0\n")) == [[1]]
    own = LinearRegression().fit([[0], [1]], [0, 1])
    bqcp.ConformalRegressor(own).conformalize(np.zeros((19, 1)), table.y).save(tmp_path / "out")
    assert "model of your own" in predict("x\n1\n", status=2).stderr


def test_a_damaged_or_missing_predictor_gets_a_message(predict, tmp_path):
    (tmp_path / "out").mkdir()
    assert "not a saved predictor" in predict("x\n1\n", status=2).stderr
    (tmp_path / "out" / "predictor.npz").write_bytes(b"PK")
    assert "cannot be loaded" in predict("x\n1\n", status=2).stderr


def test_a_folder_in_the_first_format_still_reads_its_columns(run, write):
    """Saved with --by site from "site;Fitted;y" and decimal commas, with errors of 1 to 19 at each site."""
    folder = Path(__file__).parents[1] / "fixtures" / "cli_v1"
    assert sets_of(run("predict", folder, write("fitted;site\n1.000;NORTH\n"))) == [[[982, 1018]]]
