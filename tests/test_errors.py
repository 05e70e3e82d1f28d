"""The fields by which a program acts on an error without reading its text."""

import pickle

import numpy as np
import pytest

import gradwire as gw

TENSORS = {"w": np.ones((2, 3, 4), np.float32)}


def raised(call, *arguments, **options):
    """The error, after a journey to another process."""
    with pytest.raises(gw.GradwireError) as caught:
        call(*arguments, **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (caught.type, str(caught.value))
    return copy


def test_the_reason_is_the_text_without_the_places():
    error = gw.CorruptError("it is bad (very)").at("w", 7)
    assert error.reason == "it is bad (very)"
    assert str(error) == "it is bad (very) (tensor 'w', byte 7)"
    assert error.argument is error.advice is None


@pytest.mark.parametrize(("limit", "needed"), [("max_bytes", 96), ("max_rank", 3)])
def test_a_limit_error_tells_which_limit_would_do(limit, needed):
    data = gw.encode(TENSORS)
    error = raised(gw.decode, data, limits=gw.Limits(**{limit: needed - 1}))
    assert (error.argument, error.limit, error.needed) == ("limits", limit, needed)
    assert error.reason.endswith(f"raise Limits({limit}=...)")
    assert list(gw.decode(data, limits=gw.Limits(**{error.limit: error.needed}))) == ["w"]


def test_an_error_names_the_argument_that_would_mend_it():
    assert raised(gw.decode, gw.encode(TENSORS, base=TENSORS)).argument == "base"
    error = raised(gw.encode, {"w": np.full(9, np.nan)}, "sign")
    assert error.argument == "nonfinite"
    error.advice = "tick the box"
    assert str(error).endswith("a lossy codec; tick the box (tensor 'w')")


def test_salvage_keeps_the_error_that_lost_a_tensor():
    (lost,) = gw.salvage(gw.encode(TENSORS), limits=gw.Limits(max_bytes=1)).lost_tensors
    assert (lost.error.limit, str(lost.error)) == ("max_bytes", lost.reason)
    assert lost.error.__traceback__ is None
