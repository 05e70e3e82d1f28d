"""What the factors leave of a batch of matrices, rounded to grids and written as segments."""

import math
from itertools import accumulate

import numpy as np

from ..._kernels import native
from ...format.coders.stored import SYMBOL_TYPES
from ...format.coders.streams import write_streams
from ...format.indices import DENSE
from ...format.indices.listed import Delta
from ...format.segment import segment_fields
from ...format.values import GridBlock
from ...format.values.grid import write_grid_blocks
from ...format.wire.limits import MAX_ENTRIES
from ...tensors.dtypes import F32, I64, U8, U32, Array, to_fill
from ..segments import ENCODINGS, smallest_positions
from . import constants
from .matrices import Matrices
from .parts import bands_of
from .stream_table import StreamTable
from .views import View, stored

# A probe rounds one row in so many, and needs this many rows and values to stand for the rest.
_PROBE_SHARES, _PROBE_ROWS, _PROBE_VALUES = (24, 12, 6), 24, 1 << 14


class Scales:
    """The scales of a residual's rows and columns.

    A view that is too large for a segment is cut into bands, and then has its batch to itself.
    """

    def __init__(self, matrices: Matrices, residual: Array) -> None:
        self.matrices, self.residual = matrices, residual
        self.shapes, self.views, self.lines = matrices.shapes, matrices.views, matrices.lines
        self.starts = [0] * len(self.views)
        if self.views[0].size > MAX_ENTRIES:
            (view,) = self.views
            heights = bands_of(view.rows, view.columns)
            self.shapes = np.array([(height, view.columns) for height in heights], I64)
            self.views, self.lines = [view] * len(heights), int(self.shapes.sum())
            self.starts = [top * view.columns for top in accumulate(heights[:-1], initial=0)]
        self.scales, self.sizes = np.empty(self.lines, F32), np.empty((len(self.views), 2))
        scratch = np.empty(matrices.scratch_size, F32)
        native.fit_all_scales(residual, self.shapes, self.scales, self.sizes, scratch)

    def for_bands(self, rows: Array) -> Array:
        return rows if len(rows) == len(self.views) else rows.repeat(len(self.views), 0)

    def probe(self, settings: Array) -> tuple[float, float] | None:
        """The bytes and squared error of a batch's only view, from some of its rows."""
        size = error = 0.0
        at, fitted = 0, constants.for_kernels()
        for band, (rows, columns) in enumerate(self.shapes.reshape(-1, 2).tolist()):
            least = max(_PROBE_ROWS, _PROBE_VALUES // columns)
            if not (share := next((one for one in _PROBE_SHARES if rows // one >= least), 0)):
                return None
            start, room = self.starts[band], rows // share * (columns + 1)
            values = self.residual[start : start + rows * columns]
            scales = self.scales[at : at + rows + columns]
            classes = np.empty(rows, U8), np.empty(columns, U8)
            scratch = np.empty(room + native.round_to_grids_scratch(columns), F32)
            found = native.probe_grid(
                values, scales, self.sizes[band], settings, fitted, share, *classes, scratch
            )
            at, size, error = at + rows + columns, size + found.bytes, error + found.error
        return size, error


class Grids:
    """`settings` has a row for each view, as the kernel `round_to_grids` describes them. `errors`
    are squared."""

    def __init__(self, scales: Scales, settings: Array) -> None:
        self._views, self._shapes, self._starts = scales.views, scales.shapes, scales.starts
        count, fitted, size = len(self._views), constants.FITTED, scales.residual.size
        self._banded, settings = count > len(settings), scales.for_bands(settings)
        share = min(fitted.plain_step, fitted.trellis_step)
        each = zip(scales.sizes[:, 0].tolist(), settings[:, native.STEP].tolist(), strict=True)
        highest = max([largest / (step * share or math.inf) for largest, step in each])
        bits = int(2.01 * min(highest, 2.0**23) + 5).bit_length()
        self._codes = to_fill(size, SYMBOL_TYPES[bits])
        entries = sum([view.size for view in self._views if view.is_entries])
        self._gaps = np.empty(size // 8 + count + entries, U32)
        self._grids = np.empty((count, native.GRID_FIELDS), I64)
        self._magnitudes, errors = np.empty((count, 4), F32), np.empty(count)
        self._streams = StreamTable(count, scales.lines)
        given = scales.residual, self._shapes, scales.scales, scales.sizes, settings
        blocks = self._codes, self._gaps, self._grids, self._magnitudes
        scratch = np.empty(native.round_to_grids_scratch(scales.matrices.longest), F32)
        native.round_to_grids(
            *given, constants.for_kernels(), *blocks, errors, *self._streams.arrays(), scratch
        )
        self.errors = errors.sum(keepdims=True) if self._banded else errors

    def add(self, sign: int, values: Array) -> Array:
        """Gives each view's sum of squares afterwards."""
        energies, magnitudes = np.empty(len(self._views)), self._magnitudes * F32.type(sign)
        blocks = self._codes, self._gaps, self._grids, magnitudes
        native.add_grids(self._shapes, *blocks, values, energies)
        return energies.sum(keepdims=True) if self._banded else energies

    def segments(self) -> list[list[bytes]]:
        """For each view."""
        views, ends, grids = self._views, self._streams.ends, self._grids
        context = views[0].part.prepared.context
        counts, listed, trellises, used = grids.T.tolist()
        codes, magnitudes = self._codes[: ends[-1]], stored(self._magnitudes, views)
        blocks = write_grid_blocks(
            codes, ends, self._streams.contexts(), magnitudes, used, trellises, context.coder
        )
        gap_ends, lists = [0] * len(views), blocks
        if any(listed):
            table = (grids[:, native.COUNT] * grids[:, native.LISTED]).cumsum()
            gaps, gap_ends = self._gaps[: table[-1]], table.tolist()
            lists = write_streams(gaps, table, Delta.width, context.coder, decaying=True)
        as_gaps, segments = ENCODINGS[context.index_encoding] is Delta, list[list[bytes]]()
        shapes = self._shapes.reshape(-1, 2).tolist()
        each = views, self._starts, shapes, counts, listed, gap_ends, lists, blocks
        for view, at, (rows, columns), count, is_list, end, index, block in zip(*each, strict=True):
            start, span = view.part.start + at, rows * columns
            size = view.part.prepared.context.size
            if not count:
                segments.append([])
            elif view.is_range and not is_list:
                segments.append([segment_fields(start, span, size, DENSE, GridBlock.id, 0) + block])
            elif view.is_range and as_gaps:
                fields = segment_fields(start, span, size, Delta.id, GridBlock.id, count)
                segments.append([fields + index + block])
            else:
                own = self._gaps[end - count : end]
                chosen = (own + 1).cumsum(dtype=I64) - 1 if is_list else None
                positions = view.positions(at, at + span, chosen)
                segments.append([self._at_positions(view, positions) + block])
        return [[one for band in segments for one in band]] if self._banded else segments

    def _at_positions(self, view: View, positions: Array) -> bytes:
        """All of a segment that precedes its block."""
        context, start = view.part.prepared.context, int(positions[0])
        span, encoding = int(positions[-1]) - start + 1, context.index_encoding
        alone = view.part.count == 1 and not self._banded
        if alone and encoding != "bitmap" and context.size <= ENCODINGS[encoding].max_span:
            start, span = 0, context.size
        where, index = smallest_positions(start, span, positions, context)
        fields = segment_fields(start, span, context.size, where.id, GridBlock.id, positions.size)
        return b"".join((fields, *(index or where.write(context.coder))))
