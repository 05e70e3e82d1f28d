"""Three decoders give what each vector requires. The vectors cover the spec and never change."""

import hashlib
import json
import re
import sys
from functools import partial
from pathlib import Path

import pytest

import gradwire as gw
from fuzz.agree import package_at
from fuzz.decoders import ask_package
from fuzz.targets.message import blank
from gradwire._kernels import LEVELS, simd_level, use_simd
from spec.reference import CLASS_OF, Limits, answer, philox
from spec.vectors import run

VECTORS = run.load()
SMALL = run.load(large=False)
# With those that hold only for an older decoder.
EVERY_VECTOR = {vector.file: vector for vector in (*run.load(format=1), *VECTORS)}
SPEC = (run.DIRECTORY.parent / "format.md").read_text(encoding="utf-8")


def fed(size, data, **options):
    decoder, tensors = gw.Decoder(**options), {}
    for at in range(0, len(data), size):
        tensors |= decoder.feed(data[at : at + size])
    decoder.close()
    return tensors


def verified(data, **options):
    """Any refusal is `verify`'s own."""
    gw.verify(data, **options)
    try:
        return gw.decode(data, **options)
    except gw.DecodeError as error:
        pytest.fail(f"verify passed what decode refuses: {error}")


def over_other_bits(data, **options):
    """Into memory that is not zeros, so that an element left unwritten shows."""
    return gw.decode(data, out=blank(gw.decode(data, **options)), **options)


@pytest.mark.parametrize("level", LEVELS)
def test_decode(level):
    assert run.check(package_at(level), VECTORS, refusals=True) == []


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "way",
    [partial(fed, 7), partial(fed, 1 << 20), verified, over_other_bits],
    ids=["pieces", "whole", "verify", "out"],
)
def test_the_other_ways_to_read(way, level):
    before = simd_level()
    use_simd(level)
    try:
        assert run.check(partial(ask_package, decode=way), SMALL, refusals=True) == []
    finally:
        use_simd(before)


def test_salvage_leaves_zero_bits_in_a_dtype_that_has_no_zero():
    data = EVERY_VECTOR["good/dtypes-as-bits-gaps.gw"].message
    (part,) = gw.salvage(data[:36]).partial.values()
    assert part.values.tobytes() == b"\0\x7f" + bytes(5)


def test_the_reference():
    assert run.check(answer, VECTORS, refusals=True) == []


def test_rust(rust):
    assert run.check(rust.ask, VECTORS, refusals=True) == []


def test_a_decoder_of_version_1_is_certified_as_such():
    def version_1(line):
        assert "state=" not in line
        if any(word.partition("=")[2].startswith("8947574602") for word in line.split()):
            assert "base=" not in line
            return {"error": "unsupported", "refusal": "version"}
        return answer(line)

    older = run.load(format=1, large=False)
    assert run.check(version_1, older, refusals=True) == []
    assert {v.file for v in older} - {v.file for v in VECTORS} == {"unsupported/version--2.gw"}
    assert len(run.check(answer, older, refusals=True)) > 100


@pytest.mark.parametrize("data", ["0aff", "0afe", "0a", "0AFF", "0a ff", "0af", "", None, 10])
def test_a_digest_admits_only_its_data(data):
    digest = hashlib.sha256(b"\x0a\xff").hexdigest()
    # A decoder cannot pass by quoting the digest.
    reply = {"tensors": [{"data": data, "sha256": digest}]}
    assert (run.compare({"tensors": [{"sha256": digest}]}, reply) is None) == (data == "0aff")


def test_only_a_large_vector_may_be_refused_for_want_of_memory():
    def failures(refusal):
        return run.check(lambda _: {"error": "limit", "refusal": refusal}, VECTORS, refusals=True)

    assert len(VECTORS) > len(SMALL) == len(failures("limit-memory"))
    assert any("after-most-bytes" in line for line in failures("limit-bytes"))


def test_the_total_counts_the_vectors_that_an_option_excused(capsys):
    refuse = """import sys\nfor _ in sys.stdin: print('{"error": "unsupported"}', flush=True)"""

    def total(*options):
        assert run.main([*options, "--", sys.executable, "-c", refuse]) == 1
        return capsys.readouterr().out.splitlines()[-1]

    def refused(vectors):
        return sum(vector.expect.get("error") == "unsupported" for vector in vectors)

    passed, zstd = refused(VECTORS), sum("zstd" in vector.needs for vector in VECTORS)
    assert total() == f"{passed} of {len(VECTORS)} vectors pass"
    assert total("--without", "zstd") == (
        f"{passed + zstd} of {len(VECTORS)} vectors pass; "
        f"--without zstd made {zstd} expect unsupported"
    )
    newer = sum(vector.format == 2 for vector in VECTORS)
    assert total("--format", "1").endswith(f"pass; --format 1 made {newer} expect unsupported")


def test_every_refusal_of_the_spec_has_a_vector_of_its_class():
    rules, _, table = SPEC.partition("## 12. Refusals")
    rows = re.findall(r"^\| (\w+) \|.*\| (`.*`) \|$", table, re.MULTILINE)
    classes = {name: row for row, names in rows for name in re.findall(r"`(.+?)`", names)}
    assert set(re.findall(r"\[`([a-z0-9-]+)`\]", rules)) - {"brackets"} == set(classes)
    assert dict(CLASS_OF) == classes
    refused = {(v.expect["refusal"], v.expect["error"]) for v in VECTORS if "error" in v.expect}
    assert refused == set(classes.items())


def test_every_file_is_in_the_manifest():
    files = [path.relative_to(run.DIRECTORY).as_posix() for path in run.DIRECTORY.glob("*/*.gw")]
    assert sorted(files) == sorted(EVERY_VECTOR)


def digest(vector):
    """Of all that a decoder sees or must give. A comment may be improved."""
    fixed = json.dumps([vector.request(), vector.needs, vector.expect], sort_keys=True)
    return hashlib.sha256(fixed.encode()).hexdigest()[:16]


def test_vectors_are_frozen():
    frozen = Path(__file__).with_name("frozen_vectors.txt").read_text().splitlines()
    present = [f"{digest(vector)} {file}" for file, vector in EVERY_VECTOR.items()]
    assert not set(frozen) - set(present), "a vector was changed or removed"
    assert not set(present) - set(frozen), "append a new vector's line to frozen_vectors.txt"


def test_what_no_vector_is_large_enough_to_show():
    powers = re.findall(r"^\| `(max_\w+)` \| 2\^(\d+) \|", SPEC, re.MULTILINE)
    assert len(powers) == 4
    for name, power in powers:
        assert getattr(Limits(), name) == getattr(gw.Limits(), name) == 2 ** int(power)
    i, words = re.search(r"for `i` = `(\w+)` too: `(.+?)`", SPEC).groups()
    assert list(philox._block(0, int(i, 16))) == [int(word, 16) for word in words.split(", ")]
