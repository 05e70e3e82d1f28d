import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradwire as gw
from gradwire.torch import plan_shards

SHAPES = st.one_of(
    st.lists(st.integers(0, 20), max_size=4),
    st.tuples(st.integers(1, 700), st.integers(1, 700)),
    st.tuples(st.just(1), st.just(1), st.integers(1, 100_000)),
)


@given(st.lists(SHAPES, max_size=6), st.integers(1, 40))
def test_every_value_has_one_owner_and_cuts_are_few(shapes, ranks):
    owners = {str(n): torch.zeros(tuple(shape), dtype=torch.int8) for n, shape in enumerate(shapes)}
    shards = plan_shards({name: tensor.shape for name, tensor in owners.items()}, ranks)
    assert len(shards) == ranks
    assert len(shapes) <= sum(map(len, shards)) < len(shapes) + ranks
    for shard in shards:
        assert len({piece.name for piece in shard}) == len(shard)
        for piece in shard:
            piece.of(owners[piece.name]).add_(1)
    assert all((counts == 1).all() for counts in owners.values())


@pytest.mark.parametrize("ranks", [3, 64, 500])
def test_shards_are_even_and_pieces_near_square(ranks):
    shards = plan_shards({"a": (4096, 4096), "b": (1024, 16384)}, ranks)
    sizes = [sum(piece.size for piece in shard) for shard in shards]
    assert max(sizes) < 1.2 * min(sizes)
    if ranks > 3:
        largest = [max(shard, key=lambda piece: piece.size).shape for shard in shards]
        assert max(max(shape) / min(shape) for shape in largest) < 4


def test_few_values_get_one_owner():
    assert [len(shard) for shard in plan_shards({"a": (10, 10), "b": (5,)}, 3)] == [2, 0, 0]
    with pytest.raises(gw.InputError, match="ranks"):
        plan_shards({}, 0)
