"""The generator reaches every feature of version 2, and mutants get past their checks."""

import random
from collections import Counter

from fuzz.bases import case_for
from fuzz.forge import checks, ids
from fuzz.forge.reading import declarations, split
from fuzz.generate import generate
from fuzz.mutation import mutate_message
from fuzz.targets import patch
from spec.reference import answer
from spec.vectors.run import BYTE_CODERS, request

CASES = [generate(seed, BYTE_CODERS) for seed in range(1500)]


def tensors_of(message):
    return declarations(split(message))


def first_segment(message, tensor):
    """Its index encoding, and the patch's layer kind."""
    body = split(message)[tensor.record][1]
    return body[tensor.checks_at + 2 * len(tensor.base_checks) + 1], tensor.layers[0]


def test_the_check_is_that_of_the_spec():
    assert checks.check(b"123456789") == 0x31762D87
    assert checks.check(b"\xff" * 5000) == 0x3485134F


def test_the_generator_keeps_to_the_newest_version_it_is_given():
    assert 600 < sum(case.message[4] == 2 for case in CASES) < 900
    older = [generate(seed, newest=1) for seed in range(100)]
    assert {(case.message[4], case.state) for case in older} == {(1, None)}


def test_the_generator_reaches_version_2():
    found = [(case.message, tensor) for case in CASES for tensor in tensors_of(case.message)]
    assert {tensor.dtype for _, tensor in found} == set(range(32))
    assert {tensor.part_order for _, tensor in found} == set(range(8))
    ties = {(t.based, bool(t.base_checks), t.patch) for _, t in found if t.tied}
    assert len(ties) == 4
    patches = [(t.dtype, *first_segment(data, t)) for data, t in found if t.patch and not t.tied]
    assert len({(encoding, kind) for _, encoding, kind in patches}) == 6 + 7
    sizes = {ids.ELEMENT_BYTES[dtype] for dtype, encoding, _ in patches if encoding == ids.EXPONENT}
    assert sizes == {1, 2, 4, 8}


def test_every_way_to_apply_a_difference_agrees():
    seeds = list(patch.seeds())
    assert len(seeds) > 300
    for data in seeds:
        patch.check(data)


def test_mutated_patches_are_often_valid_and_meet_the_rules_behind_the_checks():
    rng, outcomes = random.Random(0), Counter()

    def nudge(data, most):
        at = rng.randrange(len(data))
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(3)]) + data[at + 1 :]

    small = [case.message for case in CASES if len(case.message) < 300]
    patches = [data for data in small if [t.patch for t in tensors_of(data)] == [True]]
    for seed, data in enumerate(patches * 12):
        mutant = mutate_message(data, 4096, seed, nudge)
        before, after = (answer(request(*case_for(one))) for one in (data, mutant))
        outcomes[after.get("refusal", "same" if after == before else "changed")] += 1
    assert outcomes["changed"] > 5 * outcomes["result-check"] > 0
    assert {"classes", "positions", "segment-range", "block-use"} <= set(outcomes)
