"""What a prototype turns into: the Python function, its checks, and its stub."""

import ast

import numpy as np
import pytest

from fuzz.kernels import ROLES
from gradwire._kernels import NOTHING, native
from tools import bind_kernels

HEADERS = bind_kernels.read_headers()
VALUES = np.array([3, -4, 0], np.float32)


def test_the_stub_is_up_to_date():
    written = bind_kernels.STUB.read_text(encoding="utf-8")
    assert written == bind_kernels.stub(HEADERS), "run `python tools/bind_kernels.py`"


def test_the_stub_names_just_what_the_module_has():
    body = ast.parse(bind_kernels.STUB.read_text(encoding="utf-8")).body
    names = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.target.id for node in body if isinstance(node, ast.AnnAssign)}
    assert {n for n in names if n[0] != "_"} == {n for n in dir(native) if n[0] != "_"}


def test_results_are_named_and_typed():
    found = native.value_range(VALUES)
    assert isinstance(found, native.Range)
    assert (found.least, found.greatest) == (-4.0, 3.0)
    assert found.finite is True
    assert native.moments(VALUES, 2.0, 1.0) == (-5.0, 15.0, 107.0, 1)
    assert native.energy(VALUES) == 25.0
    assert native.clamp(VALUES.copy()) is None


def test_arguments_may_be_named_in_any_order():
    assert native.moments(VALUES, centre=1.0, factor=2.0) == native.moments(VALUES, 2.0, 1.0)


@pytest.mark.parametrize(
    ("positional", "named", "words"),
    [
        ((VALUES, 1.0), {}, "takes 3 arguments, not 2"),
        ((VALUES, 1.0, 0.0, 0.0), {}, "takes 3 arguments, not 4"),
        ((VALUES, 1.0), {"center": 0.0}, "needs the argument `centre`"),
        ((VALUES, 1.0), {"factor": 0.0}, "needs the argument `centre`"),
        ((VALUES, "1", 0.0), {}, "real number"),
        (([1.0], 1.0, 0.0), {}, "bytes-like"),
    ],
)
def test_a_wrong_call_is_a_type_error(positional, named, words):
    with pytest.raises(TypeError, match=words):
        native.moments(*positional, **named)


def test_item_sizes_follow_the_parameter_types():
    with pytest.raises(ValueError, match="`values` of energy cannot have items of 2 bytes"):
        native.energy(VALUES.astype(np.float16))
    with pytest.raises(ValueError, match="`p` of matmul cannot have items of 8 bytes"):
        native.matmul(VALUES.astype(np.float64), VALUES, False, 3, NOTHING)
    with pytest.raises(ValueError, match="`symbols` of rice_plan cannot have items of 3 bytes"):
        native.rice_plan(np.zeros(4, "S3"), 8)


def test_the_reals_of_one_call_have_one_type():
    out = np.zeros(3)
    with pytest.raises(ValueError, match="`out` of amplify cannot have items of 8 bytes"):
        native.amplify(VALUES, 2.0, out)
    assert not out.any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_empty_array_stands_for_any_type(dtype):
    x = VALUES.astype(dtype)
    assert native.subtract_at(x[:1] / 3, np.array([1]), x, NOTHING) == (16.0, 25.0)
    assert native.energy(NOTHING) == 0.0


def test_an_output_must_be_writable():
    out = np.zeros(3, np.float32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        native.amplify(VALUES, 2.0, out)


def test_a_scratch_size_is_the_least_that_its_kernel_takes():
    longs, back, gram = (np.empty(size, np.float32) for size in (3, 1, 1))
    arguments = (VALUES, 3, False, 1000, np.ones(1, np.float32), longs, back, gram)
    scratch = np.empty(native.power_step_scratch(1, 1), np.float32)
    native.power_step(*arguments, scratch)
    assert gram[0] == pytest.approx(25 * (1000 / native.POWER_NORM) ** 2, rel=1e-3)
    with pytest.raises(ValueError, match="power_step do not fit together"):
        native.power_step(*arguments, scratch[1:])


@pytest.mark.parametrize("name", ROLES)
def test_the_fuzzers_roles_fit_the_prototype(name):
    (kernel,) = (one for header in HEADERS for one in header.kernels if one.name == name)
    for role, (type, _) in zip(ROLES[name], kernel.parameters, strict=True):
        assert role in {"in": "mr", "out": "wopsfa"}.get(type.rpartition("_")[2], "i")


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        ("int64_t gw_f(float *values);", r"`float \*values` is not a name with a type"),
        ("int64_t gw_f(size_t from);", "`from` is a keyword"),
        ("int gw_f(size_t n);", "cannot return int"),
        ("int64_t gw_f(gw_unknown *result);", "a struct from above"),
        ("void gw_f(double *result);", "must return int64_t"),
        ("int64_t f(size_t n);", "expected a prototype"),
        ("typedef struct { float x; } gw_s;", "`float x` is not"),
    ],
)
def test_what_cannot_be_bound_is_refused_with_its_line(tmp_path, declaration, words):
    (header := tmp_path / "toy.h").write_text(f"/* Toys. */\n\n{declaration}\n")
    with pytest.raises(bind_kernels.DeclarationError, match=f"toy.h:3: .*{words}"):
        bind_kernels.parse(header)
