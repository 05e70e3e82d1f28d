"""The loops of `grid`, `lowrank` and `rans` against their definitions, down each of their paths."""

import numpy as np
import pytest
from samples import F32, F64, each

import gradwire as gw
from gradwire._kernels import LEVELS, NOTHING, native, use_simd

NEXT = np.array([[0, 2], [7, 5], [1, 3], [6, 4], [2, 0], [5, 7], [3, 1], [4, 6]])


@pytest.fixture(autouse=True, params=LEVELS)
def level(request):
    before = gw.simd_level()
    use_simd(request.param)
    yield
    use_simd(before)


def added(onto, values):
    largest = np.finfo(onto.dtype).max
    return np.clip(onto + values, -largest, largest)


def grid_values(codes, trellis, magnitudes):
    codes = codes.astype(np.int64)
    levels, negative = (codes + 1) // 2, codes % 2
    if trellis:
        levels, states = codes, np.zeros(16, int)
        for at in range(0, codes.size, 16):
            part = codes[at : at + 16]
            negative[at : at + 16] = (part + states[: part.size]) % 2
            states = NEXT[states[: part.size], (part + 1) // 2 % 2]
    values = levels.astype(magnitudes.dtype) * magnitudes[0]
    for level in range(1, magnitudes.size):
        values[levels == level] = magnitudes[level]
    return np.where(negative, -values, values)


@each("trellis", [False, True])
@each("dtype", [F32, F64])
@each("width", [7, 8, 16, 30])
@np.errstate(over="ignore")
def test_grid(width, dtype, trellis):
    rng, largest = np.random.default_rng(width), np.finfo(dtype).max
    for count in 1, 31, 1023, 4096, 5003:
        codes = (rng.geometric(0.3, count) - 1).astype(np.min_scalar_type(2**width - 1))
        codes[rng.integers(count, size=4)] = 2**width - rng.integers(1, 5, 4)
        for step, centroids in (0.37, 3), (-0.37, 1), (0.37, 0), (largest / 50, 2):
            magnitudes = np.array([1, 0.8, 1.9, 3.1], dtype)[: 1 + centroids] * dtype.type(step)
            values = grid_values(codes, trellis, magnitudes)
            for add in False, True:
                sum = rng.uniform(-40, 40, count).astype(dtype) * dtype.type(step)
                expected = added(sum if add else np.zeros_like(sum), values)
                assert native.grid_expand(codes, trellis, magnitudes, sum, add) == 0
                assert sum.tobytes() == expected.tobytes()


@each("live", [0, 0.02, 0.7, 1])
@each("dtype", [F32, F64])
@each("shape", [(1, 1, 1), (7, 3, 5), (300, 4, 64), (203, 31, 77)])
@np.errstate(over="ignore")
def test_lowrank_with_any_share_of_rows_that_are_not_zero(shape, dtype, live):
    (rows, rank, columns), rng = shape, np.random.default_rng(0)
    weights = rng.integers(1, 2**15, rank, np.uint16)
    left = rng.integers(0, 2**16, (rank, rows), np.uint16) * (rng.random(rows) < live)
    # Some rows have only their last direction.
    left[:-1, ::3] = 0
    right = rng.integers(0, 2**16, (rank, columns), np.uint16)
    a, b = ((codes >> 1) ^ -(codes & 1) for codes in (left.astype(int), right.astype(int)))
    product = ((weights[:, None] * a).astype(np.int16).T @ b).astype(np.int32).astype(dtype)
    scratch = np.empty(native.lowrank_expand_scratch(rank, columns), np.uint32)
    for first, scale in (0, 1e-9), (rows // 2, -1e-9), (0, np.finfo(dtype).max / 1e8):
        scale = np.array([scale], dtype)
        values = (product[first:] * scale).ravel()
        other, out = rng.standard_normal((2, values.size)).astype(dtype)
        for onto in out, other, NOTHING:
            expected = added(onto if onto.size else np.zeros_like(out), values)
            native.lowrank_expand(weights, left, right, scale, first, onto, out, scratch)
            assert out.tobytes() == expected.tobytes()


@each("lanes", [1, 4, 8, 16, 32, 64, 128])
@each("tables", [1, 7, 17, 32])
def test_rans_round_trips_at_every_resolution(tables, lanes):
    rng, rows, columns, floor = np.random.default_rng(lanes), 41, 331, 3
    classes = [rng.integers(0, tables // 2 + floor, size, np.uint8) for size in (rows, columns)]
    picked = np.clip(np.add.outer(*classes).astype(int) - floor, 0, tables - 1).ravel()
    contexts = *classes, tables, floor
    for resolution in range(13):
        for decay in 0.05, 0.5, 0.95:
            # Table 0 has a lone token, unless it is the only one.
            frequencies, tokens = np.zeros((tables, 256), np.uint16), np.empty(picked.size, "u1")
            for table in range(tables):
                slots = (rng.geometric(decay, 2**resolution) - 1).clip(0, 255)
                slots *= table > 0 or tables == 1
                frequencies[table] = np.bincount(slots, minlength=256)
                tokens[picked == table] = rng.choice(slots, np.count_nonzero(picked == table))
            fitted = frequencies, np.full(tables, resolution, np.uint8)
            side = np.empty(1 << 16, np.uint8)
            side = side[: native.rans_side(tokens, tokens, 7, 0, *fitted, side)]
            coded = np.empty(native.rans_encode_bound(tokens.size, lanes), np.uint16)
            coded = coded[native.rans_encode(tokens, *contexts, *fitted, lanes, coded) :]
            scratch = np.empty(native.rans_decode_scratch(tables), np.uint32)
            found = np.empty_like(tokens)
            assert native.rans_decode(side, coded, lanes, 8, 7, 0, *contexts, scratch, found) == 0
            assert np.array_equal(found, tokens)


@each("scale", [np.inf, np.nan])
def test_lowrank_needs_a_finite_scale(scale):
    one, out = np.ones(1, np.uint16), np.zeros(1, F32)
    scratch = np.empty(native.lowrank_expand_scratch(1, 1), np.uint32)
    with pytest.raises(ValueError, match="lowrank_expand"):
        native.lowrank_expand(one, one, one, np.array([scale], F32), 0, NOTHING, out, scratch)


@each("tables", [1, 2, 7, 20, 32])
@each("heavy", [0, 0.01, 0.3])
def test_rans_fits_each_table_to_its_own_mostly_zero_tokens(tables, heavy):
    """Each table has 4096 tokens, so its frequencies are its counts, rounded to its resolution."""
    rng, columns = np.random.default_rng(tables), 4096
    symbols = rng.choice(np.uint8([0, 1, 2]), (tables, columns), p=[0.8, 0.15, 0.05])
    symbols[::3] = np.where(rng.random(columns) < heavy, rng.integers(3, 8, columns), symbols[::3])
    counts = np.stack([np.bincount(row, minlength=256) for row in symbols])
    classes = np.arange(tables, dtype=np.uint8), np.zeros(columns, np.uint8)
    for flat, (rows, across) in (symbols.ravel(), classes), (symbols.T.ravel(), classes[::-1]):
        frequencies, resolutions = np.empty((tables, 256), np.uint16), np.empty(tables, np.uint8)
        scratch = np.empty(native.rans_plan_scratch(tables), np.uint32)
        room = np.empty_like(flat), frequencies, resolutions, scratch
        native.rans_plan(flat, 3, True, rows, across, tables, 0, 0, *room)
        assert np.array_equal(frequencies > 0, counts > 0)
        slot = 4096 >> resolutions[:, None].astype(int)
        assert (np.abs(frequencies * slot - counts) < 4 * slot).all()


@each("columns", [32, 37, 1024, 2100])
@each("offset", [0, 1])
def test_blending_and_surveying_at_once_is_one_after_the_other(columns, offset):
    rng, rows = np.random.default_rng(columns), 40
    kept, given, out = rng.standard_normal((3, rows, columns), F32)
    kept[3:9], given[5:12], given[20] = 0, 0, -0.5 * kept[20]
    out = np.append(np.ones(offset, F32), out)[offset:]
    survey, energies = np.empty(native.SURVEY_FIELDS), np.empty(rows + columns, F32)
    native.blend_and_survey(kept, 0.5, given, columns, out, energies, survey)
    assert np.array_equal(out, (0.5 * kept + given).ravel())
    wanted, wanted_energies = np.empty_like(survey), np.empty_like(energies)
    native.survey(out, np.array([rows, columns]), wanted_energies, wanted, NOTHING)
    assert np.array_equal(survey, wanted) and np.array_equal(energies, wanted_energies)
    assert survey[native.LIVE_ROWS] == rows - 5


@each("count", [5, 512, 3001])
@each("trellis", [False, True])
def test_adding_a_grid_gives_the_sum_of_squares(count, trellis):
    rng = np.random.default_rng(count)
    codes, magnitudes = rng.integers(0, 9, count, np.uint8), np.array([0.5, 0.4], F32)
    values = rng.standard_normal(count, F32)
    wanted = values + grid_values(codes, trellis, magnitudes)
    energy = native.add_grid(codes, trellis, magnitudes, values)
    assert np.array_equal(values, wanted)
    assert energy == pytest.approx(np.square(wanted, dtype=F64).sum(), rel=1e-6)
