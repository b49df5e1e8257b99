import json

import pytest


@pytest.mark.parametrize(
    ("flags", "fewest"), [([], 9), (["--confidence", 0.95], 19), (["--assurance", 0.95], 29)]
)
def test_the_fewest_labels_for_a_finite_threshold(run, flags, fewest):
    assert f"at least {fewest} calibration labels" in run("plan", *flags).stdout
    plans = json.loads(run("plan", *flags, "--labels", fewest - 1, "--labels", fewest, "--json").stdout)[
        "plans"
    ]
    assert [plan["rank"] for plan in plans] == [None, fewest]


def test_what_nine_labels_give(run):
    """Coverage is then the largest of nine uniform numbers."""
    (plan,) = json.loads(run("plan", "--labels", 9, "--json").stdout)["plans"]
    assert plan["mean_coverage"] == 0.9
    assert plan["coverage_range"] == pytest.approx([0.05 ** (1 / 9), 0.95 ** (1 / 9)])
    assert plan["chance_of_confidence"] == pytest.approx(1 - 0.9**9)


def test_the_labels_for_a_floor_on_coverage_are_two_counts(run):
    assert "first reached at 558 labels, and for good from 650" in run("plan", "--min-coverage", 0.88).stdout
    result = json.loads(run("plan", "--min-coverage", 0.88, "--assurance", 0.95, "--json").stdout)
    assert result["labels_needed"] == {"first": 558, "always": 650}
    assert result["plans"][0]["rank"] == 586  # the plain rank for 0.9


@pytest.mark.parametrize("flags", [["--min-coverage", 0.9], ["--labels", 0], ["--confidence", 1 - 1e-12]])
def test_an_impossible_plan_is_refused(run, flags):
    assert run("plan", *flags, status=2).stdout == ""
