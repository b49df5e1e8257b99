import pytest

from bqcp.tables.spelling import closest_label, match_labels


@pytest.mark.parametrize(
    ("value", "known", "expected"),
    [
        ("NORTH", ["north", "south"], "north"),
        (" North. ", ["north", "south"], "north"),
        ("Zu\u0308rich", ["Zürich"], "Zürich"),
        (501, ["00501", "00502"], "00501"),
        (2.0, ["1", "2"], "2"),
        ("2", [1, 2], 2),
        ("7", ["007", "7"], "7"),
        ("07", ["007", "7"], "07"),
        ("CAT", ["cat", "Cat"], "CAT"),
        ("1.10", ["1.1"], "1.10"),
        ("A-", ["A", "A+"], "A-"),
        (None, ["None"], None),
    ],
)
def test_a_value_matches_the_one_label_that_it_spells(value, known, expected):
    assert match_labels([value], known) == [expected]


def test_only_a_near_miss_is_suggested():
    assert closest_label("Nort", ["north", "east"]) == "north"
    assert closest_label("up", ["north", "east"]) is None
