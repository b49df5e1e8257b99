import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from bqcp.search.space import Choice, Integer, Real, Space, sobol_params

KNOBS = {
    "lam": Real(-0.5, 5),
    "rate": Real(1e-3, 1, log=True),
    "depth": Integer(-2, 8),
    "leaves": Integer(1, 1000, log=True),
    "kind": Choice([None, (8, 8), "a", 1, 1.0]),
    "fixed": Real(2, 2),
}


@given(st.lists(st.floats(-0.5, 1.5), min_size=6, max_size=6))
def test_every_point_decodes_into_the_space_and_back(unit):
    space = Space(KNOBS)
    codes = space.from_unit(np.array([unit]))
    params = space.decode(tuple(codes[0]))
    assert list(params) == list(KNOBS)
    assert all(KNOBS[name].contains(value) for name, value in params.items())
    assert (type(params["lam"]), type(params["depth"])) == (float, int)
    assert space.encode(params) == tuple(codes[0])
    np.testing.assert_allclose(space.from_unit(space.to_unit(codes)), codes, atol=1e-12)


def test_draws_are_even_over_integers_and_over_decades():
    draws = sobol_params({"n": Integer(1, 4), "rate": Real(1e-4, 1, log=True)}, 64, seed=0)
    assert np.bincount([draw["n"] for draw in draws]).tolist() == [0, 16, 16, 16, 16]
    assert np.histogram([np.log10(draw["rate"]) for draw in draws], 4, (-4, 0))[0].tolist() == [16] * 4


def test_options_match_by_value_and_keep_their_type():
    choice = Choice([1, 1.0, True, Ridge(alpha=2), np.arange(3)])
    values = (np.int64(1), 1.0, True, Ridge(alpha=2), np.arange(3))
    assert [choice._code(value) for value in values] == [0, 1, 2, 3, 4]
    assert not choice.contains(Ridge(alpha=3))
    assert Choice([2, 3]).contains(2.0)
    assert not any(Integer(0, 3).contains(value) for value in (None, 1.5, "1", True, np.nan))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Real(2, 1), ValueError, "low <= high"),
        (lambda: Real(0, 1, log=True), ValueError, "low > 0"),
        (lambda: Real(0, np.inf), ValueError, "finite"),
        (lambda: Real(np.nan, 1), ValueError, "finite"),
        (lambda: Real("0", 1), TypeError, "numbers"),
        (lambda: Integer(0.5, 3), ValueError, "whole"),
        (lambda: Choice([]), ValueError, "at least one"),
        (lambda: Choice("abc"), TypeError, "list"),
        (lambda: Choice({"a", "b"}), TypeError, "list"),
        (lambda: Choice(["a", "a"]), ValueError, "twice"),
        (lambda: Choice(range(10**12)), ValueError, "limit"),
        (lambda: Space({"a": (0, 1)}), TypeError, r"space\['a'\]"),
        (lambda: Space({str(n): Real(0, 1) for n in range(201)}), ValueError, "limit"),
        (lambda: Space(KNOBS).encode({"lamb": 1}), ValueError, "'lamb'"),
        (lambda: Space(KNOBS).encode({"lam": 6}), ValueError, "lam=6"),
    ],
)
def test_bad_spaces_name_their_fault(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_spaces_do_not_load_torch():
    code = "import sys, bqcp; bqcp.Choice([bqcp.Real(0, 1)]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
