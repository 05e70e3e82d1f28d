"""NNCodec (DeepCABAC with trellis quantization), and its error as a function of size.

One quantization parameter, qp, sets the step for the whole set; four units double the step.
A round trip takes seconds, so each measured (qp, bits, error) is cached beside the corpus,
under a digest of the set's values. A query measures only the points that it still lacks.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.corpus import Tensors, cache_directory, load
from benchmarks.peers.base import Peer
from benchmarks.timing import bits_per_value, relative_error

RATES = (0.1, 0.25, 1.0, 2.0, 4.0)

_QP_DENSITY = 2
_QP_PER_OCTAVE = 2**_QP_DENSITY
_QP_RANGE = range(-128, 128)  # The field has 6 + _QP_DENSITY bits.
_UNARY_LENGTH_MINUS_1 = 10  # NNCodec's default.


class NNCodec(Peer):
    name = "NNCodec"
    modules = ("nncodec.nnc_core",)

    def __init__(self, qp: int = -38) -> None:
        self.qp = qp

    def encode(self, tensors: Tensors) -> bytearray:
        from nncodec.nnc_core import approximator, coder, nnr_model

        model = nnr_model.NNRModel(tensors).model_info
        data = approximator.init_approx_data(tensors, model, _QP_DENSITY, scan_order=0)
        settings = approximator.ApproxInfo(
            data,
            model,
            approx_method="uniform",
            codebook_mode=0,
            qp=self.qp,
            opt_qp=False,
            disable_dq=False,
            cabac_unary_length_minus1=_UNARY_LENGTH_MINUS_1,
            lambda_scale=0,
            # Left alone, vectors get a finer step, which costs bits and buys little error.
            qp_per_tensor=dict.fromkeys(tensors, np.int32(self.qp)),
        )
        options = {
            "cabac_unary_length_minus1": _UNARY_LENGTH_MINUS_1,
            "param_opt_flag": True,
            "partial_data_counter": 0,
            "general_profile_idc": 0,
            "mps_parent_signalling_enabled_flag": 0,
            "parent_node_id_present_flag": 0,
            "node_id_present_flag": 0,
        }
        quantized = approximator.approx(settings.approx_info, model, data, options)
        return coder.encode(enc_info=options, model_info=model, approx_data=quantized)[0]

    def size(self, payload: bytearray) -> int:
        return len(payload)

    def decode(self, payload: bytearray) -> Tensors:
        from nncodec.nnc_core import approximator, coder

        # The decoder fills in these tables, and expects to find them there.
        model: dict[str, Any] = defaultdict(
            dict,
            topology_storage_format=None,
            topology_compression_format=None,
            performance_maps=defaultdict(dict),
            performance_map_flags=defaultdict(dict),
        )
        data = coder.decode(bytearray(payload), model, hls_stats={}, oob_dict={})
        approximator.rec(data)
        return data["parameters"]


class Point(NamedTuple):
    qp: int
    bits: float
    error: float


class _Curve:
    """The measured points of one set, kept on disk."""

    def __init__(self, set_name: str) -> None:
        self.tensors = load(set_name)
        digest = hashlib.sha256(importlib.metadata.version("nncodec").encode())
        for tensor in self.tensors.values():
            digest.update(tensor.data)
        self.path: Path = cache_directory() / f"nncodec-{set_name}-{digest.hexdigest()[:12]}.json"
        rows = json.loads(self.path.read_text()) if self.path.exists() else []
        self.points = {row[0]: Point(*row) for row in rows}

    def at(self, qp: int) -> Point:
        if qp not in self.points:
            peer = NNCodec(qp)
            payload = peer.encode(self.tensors)
            bits = bits_per_value(peer.size(payload), self.tensors)
            self.points[qp] = Point(qp, bits, relative_error(self.tensors, peer.decode(payload)))
            partial = self.path.with_suffix(f".{os.getpid()}.partial")
            partial.write_text(json.dumps(sorted(self.points.values())))
            partial.replace(self.path)
        return self.points[qp]

    def bracket(self, bits: float) -> tuple[Point, Point]:
        """Return points at adjacent qp, the first at least `bits` and the second below it."""
        if self.points:
            point = min(self.points.values(), key=lambda known: abs(known.bits - bits))
        else:
            typical = np.mean([np.abs(tensor).mean() for tensor in self.tensors.values()])
            point = self.at(round(_QP_PER_OCTAVE * math.log2(typical)))
        direction = 1 if point.bits >= bits else -1
        while True:
            # Doubling the step saves about a bit a value at most, so this seldom overshoots.
            stride = max(1, int(abs(point.bits - bits) * _QP_PER_OCTAVE))
            qp = point.qp + direction * stride
            if qp not in _QP_RANGE:
                raise ValueError(f"NNCodec cannot reach {bits} bits a value on this set")
            previous, point = point, self.at(qp)
            if (point.bits >= bits) != (previous.bits >= bits):
                if stride == 1:
                    return min(previous, point), max(previous, point)
                direction = -direction


def nncodec_curve(set_name: str) -> list[Point]:
    """Return every measured point, finest first, having bracketed each of `RATES`."""
    curve = _Curve(set_name)
    for bits in RATES:
        curve.bracket(bits)
    return sorted(curve.points.values())


def nncodec_error_at(set_name: str, bits: float) -> float:
    """Return the error at a size, taking its logarithm as linear in bits between adjacent qp."""
    fine, coarse = _Curve(set_name).bracket(bits)
    share = (bits - coarse.bits) / (fine.bits - coarse.bits)
    return float(coarse.error * (fine.error / coarse.error) ** share)


def nncodec_qp_near(set_name: str, bits: float) -> int:
    """Return the qp whose size is nearest `bits` a value."""
    return min(_Curve(set_name).bracket(bits), key=lambda point: abs(point.bits - bits)).qp
