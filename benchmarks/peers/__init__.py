"""The codecs that gradwire is measured against, behind one interface.

`standard_peers` lists them, `measure` times one on a set, and `python -m benchmarks.peers`
prints the whole table. A peer imports its library on first use, so any of them may be absent.
"""

from benchmarks.corpus import load
from benchmarks.peers.base import Measurement, Peer, measure
from benchmarks.peers.baseline import Baseline, CopyLimit, TopkLimit
from benchmarks.peers.lossless import ZipNN
from benchmarks.peers.nncodec import NNCodec, nncodec_curve, nncodec_error_at, nncodec_qp_near
from benchmarks.peers.quantizers import SZ3, Eden, GgufQ8, Hivemind8Bit

__all__ = [
    "SZ3",
    "Baseline",
    "CopyLimit",
    "Eden",
    "GgufQ8",
    "Hivemind8Bit",
    "Measurement",
    "NNCodec",
    "Peer",
    "TopkLimit",
    "ZipNN",
    "measure",
    "nncodec_curve",
    "nncodec_error_at",
    "nncodec_qp_near",
    "standard_peers",
]


def standard_peers(set_name: str, bits: int = 2) -> list[Peer]:
    """Return every peer and limit, the adjustable ones set near `bits` a value for this set.

    Peers that are not installed are included; their `missing()` says why.
    """
    nncodec, sz3 = NNCodec(), SZ3()
    if not nncodec.missing():
        nncodec = NNCodec(nncodec_qp_near(set_name, bits))
    if not sz3.missing():
        sz3 = SZ3.at_rate(load(set_name), bits)
    return [
        Baseline(0.1),
        Baseline(0.01),
        nncodec,
        sz3,
        Eden(bits),
        GgufQ8(),
        Hivemind8Bit(),
        ZipNN("float32"),
        ZipNN("bfloat16"),
        CopyLimit(),
        TopkLimit(0.01),
    ]
