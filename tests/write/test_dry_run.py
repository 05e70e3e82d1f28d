"""`check_codec` raises what encoding would, from names, shapes and dtypes alone."""

import numpy as np
import pytest

import gradwire as gw


def test_a_budget_is_refused_just_when_the_headers_exceed_it():
    like = {"w": np.ones((4, 4), np.float32), "b": np.ones(4, np.float16)}
    with pytest.raises(gw.BudgetError) as raised:
        gw.check_codec("budget(bytes=8)", like)
    least = raised.value.minimum
    gw.check_codec(f"budget(bytes={least})", like)
    assert len(gw.encode(like, f"budget(bytes={least})")) <= least
    with pytest.raises(gw.BudgetError):
        gw.check_codec(f"budget(bytes={least - 1})", like)


def test_complex_values_count_against_a_budget():
    gw.check_codec("budget(bits=1)", np.zeros(4000, np.float32))
    with pytest.raises(gw.BudgetError):
        gw.check_codec("budget(bits=1)", [np.zeros(4000, np.float32), np.zeros(400, np.complex64)])
