"""Print every peer's size, error and speed on each set, then NNCodec's error at each rate."""

import argparse

from benchmarks.corpus import ALL_SETS, SETS, load
from benchmarks.peers import NNCodec, Peer, measure, nncodec_error_at, standard_peers
from benchmarks.peers.nncodec import RATES
from benchmarks.timing import hardware, one_thread, print_table


def _row(peer: Peer, set_name: str, repeats: int) -> list[object]:
    if reason := peer.missing():
        return [peer.name, f"missing: {reason}", None, None, None]
    result = measure(peer, load(set_name), repeats)
    return [peer.name, result.bits, result.error, result.encode_mb_s, result.decode_mb_s]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=ALL_SETS, default=SETS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    one_thread()
    print(hardware(), end="\n\n")
    for name in arguments.sets:
        print_table(
            [name, "bits a value", "error", "encode MB/s", "decode MB/s"],
            [_row(peer, name, arguments.repeats) for peer in standard_peers(name)],
        )
    if not NNCodec().missing():
        print_table(
            ["NNCodec error at bits a value", *arguments.sets],
            [[bits, *(nncodec_error_at(name, bits) for name in arguments.sets)] for bits in RATES],
        )


if __name__ == "__main__":
    main()
