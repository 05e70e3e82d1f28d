# Written by tools/bind_kernels.py from gradwire/_kernels/c/api/. Do not edit.

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")
_Buffer: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]

BEST_LEVEL: int
SOURCE_CHECKSUM: int

def use_level(level: int, /) -> None: ...
def blank(size: int, /) -> bytes: ...
def populate(array: NDArray[Any], /) -> None: ...
def call_exactly(function: Callable[[], _T], /) -> _T: ...

# api/address.h

def address(data: _Buffer) -> int:
    """Where a contiguous array lies. NumPy takes ten times as long to say."""

# api/affine.h

def affine_quantize(
    values: NDArray[np.float32 | np.float64],
    group: int,
    levels: int,
    symmetric: bool,
    stochastic: bool,
    key: int,
    fixed_range: bool,
    low: float,
    high: float,
    scales: NDArray[np.float32 | np.float64],
    zero_points: _Buffer,
    codes: _Buffer,
) -> int:
    """Fits a scale and a zigzagged zero point to each group of values, and rounds to `levels`
    levels. With `fixed_range` every group covers `low` to `high`, and the values are not
    checked."""

def affine_expand(
    codes: _Buffer,
    group: int,
    scales: _Buffer,
    zero_points: _Buffer,
    sum: NDArray[np.float32 | np.float64],
    add: bool,
) -> int:
    """Writes the decoded values to `sum`, or adds them. `scales` has a real for each group, and
    `zero_points` a zigzagged integer for each group or one for all."""

# api/batches.h

def energy_of_each(
    values: NDArray[np.float32 | np.float64],
    ends: NDArray[np.uint64 | np.int64],
    energies: NDArray[np.float64],
) -> int:
    """The sum of squares of each part."""

def zeros_in_each(
    elements: _Buffer,
    size: int,
    ends: NDArray[np.uint64 | np.int64],
    flags: _Buffer,
) -> int:
    """Whether a sample of each part shows that over a sixth of its elements, of `size` bytes, have
    no bit set."""

def largest_of_each(
    values: NDArray[np.float32 | np.float64],
    ends: NDArray[np.uint64 | np.int64],
    ks: NDArray[np.uint64 | np.int64],
    positions: NDArray[np.uint64 | np.int64],
    kept: NDArray[np.float32 | np.float64],
    kept_ends: NDArray[np.uint64 | np.int64],
) -> int:
    """`largest`, with a k for each part. The outputs need room for every k, and for `largest_bound`
    of any one part. Gives how many it copied."""

def gaps_of_each(
    positions: NDArray[np.uint64 | np.int64],
    ends: NDArray[np.uint64 | np.int64],
    gaps: _Buffer,
) -> int:
    """`gaps_encode`, from 0."""

def affine_quantize_each(
    values: NDArray[np.float32 | np.float64],
    ends: NDArray[np.uint64 | np.int64],
    group: int,
    levels: int,
    symmetric: bool,
    scales: NDArray[np.float32 | np.float64],
    zero_points: _Buffer,
    group_ends: NDArray[np.uint64 | np.int64],
    codes: _Buffer,
    decoded: NDArray[np.float32 | np.float64],
) -> int:
    """`affine_quantize` to the nearest level. A `group` of 0 is the whole part. `decoded`, unless
    it is empty, gets what the codes stand for. Gives how many groups there are."""

def subtract_from_each(
    sent: NDArray[np.float32 | np.float64],
    sent_ends: NDArray[np.uint64 | np.int64],
    sparse: bool,
    positions: NDArray[np.uint64 | np.int64],
    x: NDArray[np.float32 | np.float64],
    ends: NDArray[np.uint64 | np.int64],
    energies: NDArray[np.float64],
) -> int:
    """Takes the values `sent` off each part of x, saturating: at `positions`, unless they are all
    there. `energies` has each part's sum of squares, before and after."""

# api/build_tensors.h

def build_tensors(
    message: _Buffer,
    fields: NDArray[np.uint64 | np.int64],
    scratch: NDArray[np.uint64 | np.int64],
    out: NDArray[np.uint64 | np.int64],
    built: _Buffer,
) -> int:
    """`fields` has six integers for each tensor: the byte of `out` at which it goes, a multiple of
    8; its dtype's id and size; its number of elements; whether it is wanted as entries; and how
    many integers follow for its segments. Entries are the positions of a lone segment, and then its
    values; their number stands for that of the elements. Sets built[k] to 1 for each tensor that it
    builds. It sets 0 for one that breaks a rule, has an id that it does not know, or needs more
    than `scratch`, and leaves those to the caller."""

# api/checks.h

def check_total(data: _Buffer, at: int) -> int:
    """The total of bytes that lie from byte `at` of their part on."""

def check_parts(data: _Buffer, part_bytes: int, checks: NDArray[np.uint32]) -> int:
    """The check of each run of `part_bytes`."""

def check_change(offsets: NDArray[np.uint32], old: _Buffer, new: _Buffer) -> int:
    """What a part's total gains when its elements at these offsets go from `old` to `new`."""

# api/crc.h

def crc32c(data: _Buffer, crc: int) -> int:
    """Continues `crc`, which is 0 at the start, over `data`."""

def link(offset: int, previous: int, fields: int) -> int:
    """The link of a record at `offset`. `fields` is the eight bytes of its header after the
    link."""

def find_link(data: _Buffer, start: int, offset: int, previous: int) -> int:
    """The first place at or after `start` with a header for that offset and previous link, or the
    size of the data."""

def find_pair(data: _Buffer, start: int, shift: int) -> int:
    """The first place at or after `start` whose header is followed by one that is chained to it, if
    a record's offset is its place plus `shift`; or the size of the data."""

# api/dct.h

def dct_tiles(
    values: NDArray[np.float32 | np.float64],
    columns: int,
    side: int,
    cosines: NDArray[np.float32 | np.float64],
    limit: float,
    out: NDArray[np.float32 | np.float64],
) -> int:
    """Transforms the whole tiles of a matrix, whose `side` is 16, 32 or 64, and only copies its
    ragged edges. `cosines` is cos(pi i / 128) for i below 64. Gives whether any magnitude in
    `values` is above `limit`, and refuses values that are not finite."""

# api/directions.h

THIN: int

def find_directions(
    values: NDArray[np.float32],
    shapes: NDArray[np.uint64 | np.int64],
    survey: NDArray[np.float64],
    energies: NDArray[np.float32],
    ranks: NDArray[np.uint64 | np.int64],
    passes: int,
    warm: _Buffer,
    bases: NDArray[np.float32],
    directions: NDArray[np.float32],
    strengths: NDArray[np.float32],
    scratch: NDArray[np.float32],
) -> int:
    """Finds up to `ranks` directions of each, in this many `passes` over it: matrix ~ left^T *
    diag(strengths) * right. `directions` gets each left and then its right, with unit rows.
    Strengths fall, and are zero for directions that were not found. Where `warm` is set, `bases`
    has as many rows in the space of the shorter side to start from. `survey` and `energies` are
    those of the kernel `survey`."""

def find_directions_scratch(
    shapes: NDArray[np.uint64 | np.int64],
    ranks: NDArray[np.uint64 | np.int64],
) -> int:
    """The size that `scratch` needs."""

# api/eigen.h

def eigenvectors(
    matrix: NDArray[np.float32],
    values: NDArray[np.float32],
    vectors: NDArray[np.float32],
    scratch: NDArray[np.float32],
) -> int:
    """`matrix` has `values.n` rows. `vectors` gets a unit eigenvector in each row, and `values`
    their eigenvalues, in no order. `scratch` is as large as the matrix."""

# api/factors.h

def round_factors(
    shapes: NDArray[np.uint64 | np.int64],
    found: NDArray[np.uint64 | np.int64],
    directions: NDArray[np.float32],
    strengths: NDArray[np.float32],
    ranks: NDArray[np.uint64 | np.int64],
    steps: NDArray[np.float64],
    fitted: NDArray[np.float32],
    scales: NDArray[np.float32],
    weights: NDArray[np.uint16],
    codes: NDArray[np.uint16],
    streams: NDArray[np.uint64 | np.int64],
    row_classes: _Buffer,
    column_classes: _Buffer,
    scratch: NDArray[np.float32],
) -> int:
    """Rounds the first `ranks` of each matrix's `found` directions at its step, and lowers `ranks`
    to the number that are not all zeros then. `codes` gets each left factor and then its right."""

def round_factors_scratch(longest: int) -> int:
    """For matrices with no side longer than this."""

def add_factors(
    shapes: NDArray[np.uint64 | np.int64],
    ranks: NDArray[np.uint64 | np.int64],
    scales: NDArray[np.float32],
    weights: NDArray[np.uint16],
    codes: NDArray[np.uint16],
    onto: NDArray[np.float32],
    out: NDArray[np.float32],
    scratch: NDArray[np.uint32],
) -> int:
    """out = onto + each matrix's block, as a decoder computes it. `onto` may be `out`."""

# api/floats.h

def widen(elements: _Buffer, dtype_id: int, out: NDArray[np.float32]) -> int:
    """Converts to float32, exactly."""

def narrow(values: NDArray[np.float32], dtype_id: int, out: _Buffer) -> int:
    """Rounds to the nearest element, saturating. Refuses values that are not finite."""

# api/forecast.h

POINTS: int
UNIT_POINT: int
USED: int
HAS_OFFSET: int
FRAMING: int
EXTRA_BYTES: int
ENERGY_SHARE: int
ENTRY_SPREAD: int
TRELLIS_STEP: int
LOG_UNIT: int
TERMS: int
MATRIX: int
RANK: int
WITH_GRID: int
STEP_UNIT: int
LEAST_FACTOR_STEP: int
CURVE_FIELDS: int

def forecast(
    values: NDArray[np.float32],
    shapes: NDArray[np.uint64 | np.int64],
    survey: NDArray[np.float64],
    energies: NDArray[np.float32],
    terms: NDArray[np.float64],
    found: NDArray[np.uint64 | np.int64],
    directions: NDArray[np.float32],
    strengths: NDArray[np.float32],
    fitted: NDArray[np.float32],
    curves: NDArray[np.float64],
    sizes: NDArray[np.float32],
    odds: NDArray[np.float32],
    scratch: NDArray[np.float32],
) -> int:
    """`sizes` get logarithms of bytes, and `odds` those of relative errors' odds. Gives how many
    curves it made."""

def forecast_bound(rank: int) -> int:
    """The most curves that a matrix with this many directions gets."""

def forecast_scratch() -> int: ...

# api/grid.h

def grid_expand(
    codes: _Buffer,
    trellis: bool,
    magnitudes: _Buffer,
    sum: NDArray[np.float32 | np.float64],
    add: bool,
) -> int:
    """Puts the value of each code in `sum`, or adds it. `magnitudes` is the step and then up to
    three centroids, as reals like those of `sum`. Refuses magnitudes that are not finite."""

def add_grid(codes: _Buffer, trellis: bool, magnitudes: _Buffer, sum: NDArray[np.float32]) -> float:
    """Adds them, and gives the sum of squares then, of which each few hundred are added in
    float32."""

# api/grid_quantize.h

STEP: int
CHOSEN_STEP: int
SPREAD: int
MUST_SEND: int
MAY_USE_TRELLIS: int
SETTINGS: int
COUNT: int
LISTED: int
TRELLIS: int
LEVELS: int
GRID_FIELDS: int

class GridProbe(NamedTuple):
    bytes: float
    error: float

def round_to_grids(
    values: NDArray[np.float32],
    shapes: NDArray[np.uint64 | np.int64],
    scales: NDArray[np.float32],
    sizes: NDArray[np.float64],
    settings: NDArray[np.float64],
    fitted: NDArray[np.float32],
    codes: _Buffer,
    gaps: NDArray[np.uint32],
    grids: NDArray[np.uint64 | np.int64],
    magnitudes: NDArray[np.float32],
    errors: NDArray[np.float64],
    streams: NDArray[np.uint64 | np.int64],
    row_classes: _Buffer,
    column_classes: _Buffer,
    scratch: NDArray[np.float32],
) -> int:
    """`scales` and `sizes` are what fit_all_scales gave. `errors` gets each squared error, which
    for a large matrix is scaled up from a sample. `gaps` needs room for an eighth of the values, or
    for all where they are entries."""

def round_to_grids_scratch(longest: int) -> int:
    """For matrices with no side longer than this."""

def probe_grid(
    values: NDArray[np.float32],
    scales: NDArray[np.float32],
    sizes: NDArray[np.float64],
    settings: NDArray[np.float64],
    fitted: NDArray[np.float32],
    share: int,
    row_classes: _Buffer,
    column_classes: _Buffer,
    scratch: NDArray[np.float32],
) -> GridProbe:
    """What that would give for one matrix, from rounding one row in `share`."""

def add_grids(
    shapes: NDArray[np.uint64 | np.int64],
    codes: _Buffer,
    gaps: NDArray[np.uint32],
    grids: NDArray[np.uint64 | np.int64],
    magnitudes: NDArray[np.float32],
    values: NDArray[np.float32],
    energies: NDArray[np.float64],
) -> int:
    """Adds each matrix's block to it, as a decoder would, and gives its sum of squares then."""

# api/lowrank.h

def lowrank_expand(
    weights: _Buffer,
    left: _Buffer,
    right: _Buffer,
    scale: _Buffer,
    first_row: int,
    onto: NDArray[np.float32 | np.float64],
    sum: NDArray[np.float32 | np.float64],
    scratch: NDArray[np.uint32],
) -> int:
    """sum = clamp(onto + scale * product), for as many rows from `first_row` on as `sum` holds.
    `onto` may be `sum`, or empty for zeros. The factors are 16-bit symbols, and `scale` is one
    real. A row whose left factor is zero is only copied from `onto`. All the reals must be
    finite."""

def lowrank_expand_scratch(rank: int, columns: int) -> int: ...

# api/matmul.h

MATMUL_SHORT_SIDE: int

def matmul(
    p: NDArray[np.float32],
    q: NDArray[np.float32],
    q_transposed: bool,
    inner: int,
    out: NDArray[np.float32],
) -> int:
    """out = p q, where `inner` is the side that they share, and `p` has at most MATMUL_SHORT_SIDE
    rows."""

# api/packing.h

def symbol_width(symbols: _Buffer) -> int:
    """The number of bits in the largest symbol."""

def pack(symbols: _Buffer, width: int, out: _Buffer) -> int:
    """Gives how many bytes it wrote. `out` needs eight more than that."""

def unpack(data: _Buffer, width: int, symbols: _Buffer) -> int:
    """Refuses data that does not hold exactly that many symbols."""

# api/patches.h

MOST_CLASSES: int

class ChangesFound(NamedTuple):
    changes: int
    total: int

def compare(
    base: _Buffer,
    changed: _Buffer,
    first: int,
    keys: _Buffer,
    offsets: NDArray[np.uint32],
    old: _Buffer,
    new: _Buffer,
) -> ChangesFound:
    """Lists the elements that differ, and gives the key of every element unless `keys` is empty."""

def choose_classes(keys: _Buffer, old: _Buffer, new: _Buffer, bounds: _Buffer) -> int:
    """Writes the bounds of the classes that code these changes best, and gives how many it
    wrote."""

def sort_by_class(
    keys: _Buffer,
    first: int,
    offsets: NDArray[np.uint32],
    old: _Buffer,
    new: _Buffer,
    bounds: _Buffer,
    ends: NDArray[np.uint64 | np.int64],
    gaps: NDArray[np.uint32],
    planes: _Buffer,
) -> int: ...
def find_changes(
    base: _Buffer,
    first: int,
    bounds: _Buffer,
    ends: NDArray[np.uint64 | np.int64],
    gaps: NDArray[np.uint32],
    planes: _Buffer,
    offsets: NDArray[np.uint32],
    old: _Buffer,
    new: _Buffer,
) -> ChangesFound:
    """The inverse, with the changes ascending. If a class lacks a member, `count` falls short."""

# api/planes.h

def planes_split(elements: _Buffer, rotate: bool, planes: _Buffer) -> int:
    """Writes the planes one after another, lowest first."""

def planes_join(
    elements: _Buffer,
    rotate: bool,
    plane_0: _Buffer,
    plane_1: _Buffer,
    plane_2: _Buffer,
    plane_3: _Buffer,
    plane_4: _Buffer,
    plane_5: _Buffer,
    plane_6: _Buffer,
    plane_7: _Buffer,
) -> int:
    """The inverse of planes_split. Planes beyond the size of an element are not read."""

# api/positions.h

def gaps_encode(positions: NDArray[np.uint64 | np.int64], start: int, gaps: _Buffer) -> int:
    """How many places are skipped before each position."""

def positions_decode(
    symbols: _Buffer,
    are_gaps: bool,
    start: int,
    span: int,
    positions: NDArray[np.uint64 | np.int64],
) -> int:
    """Reads gaps, or else offsets from `start`."""

def bitmap_encode(positions: NDArray[np.uint64 | np.int64], start: int, bitmap: _Buffer) -> int:
    """Sets the positions' bits in a bitmap that starts as zeros."""

def bitmap_decode(
    bitmap: _Buffer,
    start: int,
    span: int,
    positions: NDArray[np.uint64 | np.int64],
) -> int:
    """Gives how many positions there are."""

def seeded_draw(seed: int, span: int, count: int, bitmap: _Buffer) -> int:
    """Sets the bits of the spec's draw of `count` places, in a bitmap that starts as zeros."""

def seeded_split(
    seed: int,
    d: int,
    k: int,
    order: int,
    counts: NDArray[np.uint64 | np.int64],
) -> int:
    """Draws k distinct positions below d, and counts those in each span of 2^order places. `counts`
    starts as zeros."""

# api/power_step.h

POWER_RUN: int
POWER_NORM: int

def power_step(
    values: NDArray[np.float32],
    columns: int,
    turned: bool,
    multiplier: float,
    start: NDArray[np.float32],
    longs: NDArray[np.float32],
    back: NDArray[np.float32],
    gram: NDArray[np.float32],
    scratch: NDArray[np.float32],
) -> int: ...
def power_step_scratch(height: int, rank: int) -> int:
    """The size that `scratch` needs, where A has `height` rows."""

# api/rans.h

class RansModel(NamedTuple):
    bits: int
    mantissa: int
    shift: int
    wrote_tokens: bool
    lone_token: bool

def sampled_entropy(tokens: _Buffer) -> int:
    """The entropy of a sample of 4,096 tokens, in thousandths of a bit for each."""

def rans_plan(
    symbols: _Buffer,
    width: int,
    decaying: bool,
    row_classes: _Buffer,
    column_classes: _Buffer,
    tables: int,
    floor: int,
    useless: int,
    tokens: _Buffer,
    frequencies: NDArray[np.uint16],
    resolutions: _Buffer,
    scratch: NDArray[np.uint32],
) -> RansModel:
    """Chooses how symbols become tokens, and fits tables to those. `decaying` says that small
    symbols are the common ones. It may stop once it knows that the bits reach `useless`, unless
    that is 0. /"""

def rans_plan_scratch(tables: int) -> int: ...
def rans_side(
    symbols: _Buffer,
    tokens: _Buffer,
    mantissa: int,
    shift: int,
    frequencies: NDArray[np.uint16],
    resolutions: _Buffer,
    out: _Buffer,
) -> int:
    """Writes the tables and the symbols' extra bits. Gives how many bytes it wrote."""

def rans_side_bound(bits: int) -> int:
    """The size that `out` needs, for a model of that many bits."""

def rans_encode(
    tokens: _Buffer,
    row_classes: _Buffer,
    column_classes: _Buffer,
    tables: int,
    floor: int,
    frequencies: NDArray[np.uint16],
    resolutions: _Buffer,
    lanes: int,
    out: NDArray[np.uint16],
) -> int:
    """Writes the states and words at the end of `out`. Gives the index where they begin."""

def rans_encode_bound(count: int, lanes: int) -> int:
    """The size that `out` needs, for `count` tokens."""

def rans_decode(
    side: _Buffer,
    coded: _Buffer,
    lanes: int,
    width: int,
    mantissa: int,
    shift: int,
    row_classes: _Buffer,
    column_classes: _Buffer,
    tables: int,
    floor: int,
    scratch: NDArray[np.uint32],
    symbols: _Buffer,
) -> int:
    """`side` is the tables and extra bits, and `coded` the states and words. Gives 0 or a
    refusal."""

def rans_decode_scratch(tables: int) -> int: ...

# api/records.h

class ChainEnd(NamedTuple):
    offset: int
    link: int

def intact_records(message: _Buffer, offset: int, link: int) -> ChainEnd:
    """Follows a message's records from `offset`, where the link before is `link`, for as long as
    they are whole and have the right link and checksum. Gives where they end, and the last one's
    link."""

# api/rice.h

class RiceCode(NamedTuple):
    bits: int
    shift: int

def rice_plan(symbols: _Buffer, width: int) -> RiceCode:
    """The best shift, and the bits that the symbols take with it."""

def rice_encode(symbols: _Buffer, width: int, shift: int, out: _Buffer) -> int:
    """Gives the bytes written."""

def rice_decode(data: _Buffer, width: int, shift: int, symbols: _Buffer) -> int:
    """Fills `symbols`, and refuses data that they do not use up exactly."""

# api/runs.h

def decode_run(
    body: _Buffer,
    fields: NDArray[np.uint64 | np.int64],
    scratch: _Buffer,
    symbols: _Buffer,
) -> int:
    """`fields` has each stream's count, and then its own fields. Gives 0 if a stream breaks a rule,
    or needs a coder or memory that this lacks, and leaves those to the caller."""

def decode_run_scratch(bytes: int) -> int:
    """For symbols of this many bytes."""

# api/scales.h

CONTEXTS_FROM: int

class Magnitudes(NamedTuple):
    largest: float
    energy: float

class ContextChoice(NamedTuple):
    tables: int
    floor: int
    by_rows: bool
    by_columns: bool
    class_bits: float
    typical_bits: float

def fit_scales(
    matrix: NDArray[np.float32],
    columns: int,
    scales: NDArray[np.float32],
    scratch: NDArray[np.float32],
) -> Magnitudes:
    """Fits |x| ~ row scale * column scale, with column scales that average 1. `scales` gets the
    rows' and then the columns'."""

def fit_scales_scratch(rows: int, columns: int) -> int: ...
def fit_all_scales(
    values: NDArray[np.float32],
    shapes: NDArray[np.uint64 | np.int64],
    scales: NDArray[np.float32],
    magnitudes: NDArray[np.float64],
    scratch: NDArray[np.float32],
) -> int:
    """The same for each matrix of a batch. `magnitudes` gets both fields of each one's result."""

def choose_contexts(
    scales: NDArray[np.float32],
    step: float,
    fitted: NDArray[np.float32],
    row_classes: _Buffer,
    column_classes: _Buffer,
) -> ContextChoice:
    """Classes for whichever sides save more bits than they take, at this step."""

# api/sealing.h

def seal_records(records: _Buffer, offset: int, previous: int) -> int:
    """Fills in the checksum and the link of each of these records, whose lengths and kinds are in
    place. The first lies at `offset` of its message, after the link `previous`. Gives the last
    link. /"""

# api/select.h

class TileSizes(NamedTuple):
    value_scratch: int
    place_scratch: int
    outputs: int

def collect(
    values: NDArray[np.float32 | np.float64],
    least: int,
    start: int,
    positions: NDArray[np.uint64 | np.int64],
    kept: NDArray[np.float32 | np.float64],
) -> int:
    """Copies out the values whose key is at least `least`, with their positions counted from
    `start`. The outputs need room for every value. Gives how many it copied."""

def keep_largest(
    positions: NDArray[np.uint64 | np.int64],
    values: NDArray[np.float32 | np.float64],
    k: int,
) -> int:
    """Moves the k largest entries to the front of both arrays. Gives the least key kept."""

def largest(
    values: NDArray[np.float32 | np.float64],
    k: int,
    positions: NDArray[np.uint64 | np.int64],
    kept: NDArray[np.float32 | np.float64],
) -> int:
    """Copies out the k largest values, less any zeros. Gives how many it copied, and refuses values
    that are not finite."""

def largest_bound(count: int, k: int) -> int:
    """The size that both outputs need, for `count` values."""

def largest_of_tiles(
    values: NDArray[np.float32 | np.float64],
    columns: int,
    height: int,
    width: int,
    k: int,
    start: int,
    value_scratch: NDArray[np.float32 | np.float64],
    place_scratch: NDArray[np.uint64 | np.int64],
    positions: NDArray[np.uint64 | np.int64],
    kept: NDArray[np.float32 | np.float64],
) -> int:
    """Like `largest`, for each tile of a matrix. A ragged tile keeps its share of k."""

def largest_of_tiles_sizes(count: int, columns: int, height: int, width: int, k: int) -> TileSizes:
    """The sizes that its arrays need, for `count` values."""

# api/statistics.h

class Range(NamedTuple):
    least: float
    greatest: float
    finite: bool

class MomentSums(NamedTuple):
    total: float
    magnitudes: float
    squares: float
    zeros: int

class ProductSums(NamedTuple):
    crossed: float
    squares: float
    errors: float

def value_range(values: NDArray[np.float32 | np.float64]) -> Range:
    """The range of one or more values."""

def amplify(
    values: NDArray[np.float32 | np.float64],
    gain: float,
    out: NDArray[np.float32 | np.float64],
) -> int:
    """out = values * gain, saturating. Refuses values that are not finite."""

def moments(values: NDArray[np.float32 | np.float64], factor: float, centre: float) -> MomentSums:
    """With y = value * factor - centre, the sums of y, |y| and y^2; and how many values are
    zero."""

def products(
    x: NDArray[np.float32 | np.float64],
    y: NDArray[np.float32 | np.float64],
    factor: float,
) -> ProductSums:
    """With both arrays times the factor, the sums of x y, y^2 and (x - y)^2."""

def energy(values: NDArray[np.float32 | np.float64]) -> float:
    """The sum of squares."""

def blend(
    x: NDArray[np.float32 | np.float64],
    factor: float,
    y: NDArray[np.float32 | np.float64],
    out: NDArray[np.float32 | np.float64],
) -> float:
    """out = factor * x + y, where `out` may be x or y. Gives the sum of squares of `out`."""

# api/streams.h

CODER_NONE: int
CODER_RICE: int
CODER_RANS: int
CODER_SMALLEST: int
FIND_WIDTH: int

class StreamParts(NamedTuple):
    head: int
    tail: int
    verbatim: bool

def write_stream(
    symbols: _Buffer,
    coder: int,
    width: int,
    decaying: bool,
    prefer_speed: bool,
    row_classes: _Buffer,
    column_classes: _Buffer,
    tables: int,
    floor: int,
    scratch: NDArray[np.uint32],
    out: _Buffer,
) -> StreamParts:
    """`decaying` says that small symbols are the common ones, and `prefer_speed` that the stream's
    size matters less than usual. A stream with no column classes has no contexts."""

def write_streams(
    symbols: _Buffer,
    ends: NDArray[np.uint64 | np.int64],
    coder: int,
    width: int,
    decaying: bool,
    prefer_speed: bool,
    row_classes: _Buffer,
    row_ends: NDArray[np.uint64 | np.int64],
    column_classes: _Buffer,
    column_ends: NDArray[np.uint64 | np.int64],
    tables: _Buffer,
    floors: _Buffer,
    scratch: NDArray[np.uint32],
    out: _Buffer,
    out_ends: NDArray[np.uint64 | np.int64],
) -> int:
    """The same for each stream of a batch, one after the other in `out`. The six arrays of contexts
    are empty if no stream has any. Gives how many bytes it wrote."""

def write_stream_scratch(count: int, tables: int) -> int:
    """For streams of up to `count` symbols and `tables` tables."""

def write_streams_bound(
    coder: int,
    streams: int,
    tables: int,
    count: int,
    item: int,
    classes: int,
) -> int:
    """The size that `out` needs, for these totals over all streams."""

# api/sums.h

class ChangedEnergy(NamedTuple):
    before: float
    after: float

def scatter(values: _Buffer, positions: NDArray[np.uint64 | np.int64], out: _Buffer) -> int:
    """out[positions] = values"""

def add_values(values: _Buffer, sum: NDArray[np.float32 | np.float64], add: bool) -> int:
    """Writes the values to `sum`, or adds them, saturating. They are float32 or of the sum's type,
    and need not be aligned. Refuses values that are not finite."""

def clamp(values: NDArray[np.float32 | np.float64]) -> None:
    """Turns infinities into the largest finite values, and NaN into zero."""

def subtract_at(
    values: NDArray[np.float32 | np.float64],
    positions: NDArray[np.uint64 | np.int64],
    x: NDArray[np.float32 | np.float64],
    out: NDArray[np.float32 | np.float64],
) -> ChangedEnergy:
    """out[positions] = x[positions] - values, saturating. `out` is x, or empty to change nothing.
    Gives the sums of squares of those entries."""

def accumulate(
    values: NDArray[np.float32 | np.float64],
    positions: NDArray[np.uint64 | np.int64],
    factor: float,
    weight: float,
    pairs: NDArray[np.float32 | np.float64],
) -> int:
    """Adds factor * value to each position's sum, and `weight` to its weight unless the value is
    zero. The two lie side by side in `pairs`, to share a cache line. No positions means 0, 1, 2 and
    on."""

# api/survey.h

NARROW: int
LARGEST: int
MEAN: int
ENERGY: int
NONZEROS: int
LIVE_ROWS: int
LIVE_COLUMNS: int
FRACTION_BITS: int
DISTINCT: int
SURVEY_FIELDS: int
MOST_DISTINCT: int

def survey(
    values: NDArray[np.float32],
    shapes: NDArray[np.uint64 | np.int64],
    energies: NDArray[np.float32],
    survey: NDArray[np.float64],
    scratch: NDArray[np.float32],
) -> int:
    """`energies` gets those of each matrix's rows, and then of its columns."""

def blend_and_survey(
    x: NDArray[np.float32],
    factor: float,
    y: NDArray[np.float32],
    columns: int,
    out: NDArray[np.float32],
    energies: NDArray[np.float32],
    survey: NDArray[np.float64],
) -> int:
    """What `blend` and then `survey` would do for one matrix that is not narrow, in one pass."""

# api/table.h

def table_expand(
    codes: _Buffer,
    group: int,
    table_size: int,
    tables: NDArray[np.float32 | np.float64],
    sum: NDArray[np.float32 | np.float64],
    add: bool,
) -> int:
    """Writes the decoded values to `sum`, or adds them. Each group has a table of `table_size`."""

def bucket(
    values: NDArray[np.float32 | np.float64],
    edges: NDArray[np.float32 | np.float64],
    codes: _Buffer,
) -> int:
    """Each value's code is how many of the ascending edges are at or below it."""

def bucket_sums(
    values: NDArray[np.float32 | np.float64],
    factor: float,
    codes: _Buffer,
    pairs: NDArray[np.float64],
) -> int:
    """Adds value * factor, and one, to the sum and the count that are its code's pair."""

def bucket_means(
    pairs: NDArray[np.float64],
    unit: float,
    table: NDArray[np.float32 | np.float64],
) -> int:
    """Each pair's sum over its count, times the unit, saturating."""

def even_edges(
    mean: float,
    deviation: float,
    spacing: float,
    unit: float,
    edges: NDArray[np.float64],
) -> None:
    """Edges `spacing` deviations apart, times the unit. One bucket has the mean at its centre."""

def round_up(edges: NDArray[np.float64], out: NDArray[np.float32 | np.float64]) -> int:
    """The least reals at or above the edges, so that comparing with them is exact."""

def two_levels(
    values: NDArray[np.float32 | np.float64],
    group: int,
    stochastic: bool,
    key: int,
    fixed_range: bool,
    tables: NDArray[np.float32 | np.float64],
    codes: _Buffer,
) -> int:
    """Rounds to the least or the greatest value of each group, which it writes to `tables`. With
    `fixed_range` it reads them from there instead, and the values are not checked."""

def natural_round(
    values: NDArray[np.float32 | np.float64],
    key: int,
    out: NDArray[np.float32 | np.float64],
) -> int:
    """Rounds to a neighbouring power of two, without bias. Gives 1 if any value may have saturated
    instead, and refuses values that are not finite."""

def natural_dither(
    values: NDArray[np.float32 | np.float64],
    norm: float,
    levels: int,
    key: int,
    codes: _Buffer,
) -> int:
    """Rounds value / norm without bias. Code `levels` is zero, and each step away from it is the
    next of 2^(1 - levels), ..., 1/2, 1."""

# api/transforms.h

def tile_products(
    matrix: NDArray[np.float32 | np.float64],
    columns: int,
    top: int,
    bottom: int,
    left: int,
    right: int,
    tile_height: int,
    tile_width: int,
    left_basis: NDArray[np.float32 | np.float64],
    right_basis: NDArray[np.float32 | np.float64],
    scratch: NDArray[np.float32 | np.float64],
) -> int:
    """Each tile X in rows `top` to `bottom` and columns `left` to `right` becomes (L X) R, where L
    and R are the two bases."""

def tile_products_scratch(tile_height: int, tile_width: int) -> int: ...
def hadamard(values: NDArray[np.float32 | np.float64], order: int) -> int:
    """The orthonormal Hadamard transform of each block of 2^order values. What remains at the end
    goes in ever smaller powers of two."""

def flip_signs(values: NDArray[np.float32 | np.float64], seed: int) -> None:
    """Negates the values that the seed picks."""

# api/ways.h

BY_PRICE: int
WITHIN_ERROR: int
WITHIN_SIZE: int

class WayTotals(NamedTuple):
    size: float
    error: float

def pick_ways(
    sizes: NDArray[np.float32],
    odds: NDArray[np.float32],
    shifts: NDArray[np.float64],
    ways: NDArray[np.uint64 | np.int64],
    rule: int,
    setting: float,
    offsets: NDArray[np.float64],
    weights: NDArray[np.float64],
    chosen: NDArray[np.uint64 | np.int64],
    picked: NDArray[np.float64],
) -> WayTotals:
    """`shifts` has each curve's origin, then each one's size bias, then each one's error bias.
    `ways` has a row of curves for each part, and `weights` each part's factor for size, then each
    one's for error. `picked` gets each part's point, then each one's weighted size, then each one's
    error."""
