"""`decode(out=)` writes every tensor or none, and tensor subclasses serve as inputs and bases."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from samples import BF16, DTYPES, F32, any_bits, assert_same, each, normal

import gradwire as gw
from gradwire.format.base import Base
from gradwire.format.framing import start_message, tensor_record
from gradwire.format.header import Header
from gradwire.format.wire.records import Preamble
from gradwire.tensors.dtypes import BY_NAME
from gradwire.tensors.structure import MAPPING

torch = pytest.importorskip("torch")


class Wrapper(torch.Tensor):
    """Has no memory of its own, like the tensors of quantization libraries."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        result = operator(*(cls.unwrap(x) if isinstance(x, cls) else x for x in args), **kwargs)
        return args[0] if operator is torch.ops.aten.copy_.default else cls.wrap(result)

    def unwrap(self):
        return self.inner

    @classmethod
    def wrap(cls, result):
        return cls(result)


class Unwrapping(Wrapper):
    """Its operators give plain tensors."""

    wrap = staticmethod(lambda result: result)


class Dequantizing(Unwrapping):
    """Its operators work on a temporary, so writes are dropped."""

    def unwrap(self):
        return self.inner.clone()


class Rounding(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args = args[0], args[1].round()
        return super().__torch_dispatch__(operator, types, args, kwargs)


class Frozen(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            raise NotImplementedError("frozen")
        return super().__torch_dispatch__(operator, types, args, kwargs)


def as_torch(x):
    return gw.decode(gw.encode(x), framework="torch")


@each("dtype", DTYPES)
@pytest.mark.parametrize("kind", [Wrapper, Unwrapping])
def test_a_wrapper_subclass_is_written_read_and_used_as_a_base(kind, dtype):
    old, new = any_bits((3, 4), dtype, 1), any_bits((3, 4), dtype, 2)
    out = kind(as_torch(old))
    assert gw.encode(out) == gw.encode(old)
    assert gw.encode(new, base=out) == gw.encode(new, base=old)
    assert gw.decode(gw.encode(new, base=old), base=out, out=out) is out
    assert gw.encode(out.inner) == gw.encode(new)
    gw.decode(gw.encode(old), out=out)
    assert gw.encode(out.inner) == gw.encode(old)


@each("dtype", [F32, BF16])
@pytest.mark.parametrize("kind", [Dequantizing, Rounding, Frozen])
def test_a_wrapper_that_cannot_take_the_values_is_refused_with_nothing_written(kind, dtype):
    inner = [as_torch(np.full(5, 0.5, dtype)) for _ in range(3)]
    out = {"plain": inner[0], "good": Wrapper(inner[1]), "bad": kind(inner[2])}
    with pytest.raises(gw.InputError, match=f"{kind.__name__}.*'bad'"):
        gw.decode(gw.encode(dict.fromkeys(out, normal(5, dtype))), out=out)
    assert all((tensor == 0.5).all() for tensor in inner)


def test_a_wrapper_that_gives_no_values_is_not_taken_for_zeros():
    class Mute(Wrapper):
        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            return cls(args[0].inner) if operator is torch.ops.aten.detach.default else args[0]

    for x in torch.zeros(3), torch.zeros(0), torch.tensor(0.0):
        assert gw.encode(Wrapper(x)) == gw.encode(x)
    with pytest.raises(gw.InputError, match="Mute"):
        gw.encode(Mute(torch.ones(3)))


def test_wrappers_of_one_tensor_cannot_take_different_values():
    inner = torch.zeros(5)
    with pytest.raises(gw.InputError):
        gw.decode(gw.encode([normal(5), normal(5, seed=1)]), out=[Wrapper(inner), Wrapper(inner)])
    assert not inner.any()


@each("dtype", [F32, BF16])
def test_parameters_plain_subclasses_and_inference_tensors_in_any_layout(dtype):
    class Tagged(torch.Tensor):
        pass

    x = normal((3, 3), dtype)
    for layout in torch.Tensor.contiguous, torch.Tensor.t:
        blank = layout(as_torch(np.zeros_like(x)))
        with torch.inference_mode():
            inference = blank.clone()
        wrapped = torch.nn.Parameter(Wrapper(blank.clone()))
        out = [torch.nn.Parameter(blank.clone()), blank.as_subclass(Tagged), inference, wrapped]
        assert gw.encode(gw.decode(gw.encode([x] * 4), out=out)) == gw.encode([x] * 4)


def test_what_has_no_shape_or_no_memory_is_refused_with_nothing_written():
    for wrong in torch.nn.UninitializedParameter(), torch.zeros(3, device="meta"), np.float32(0):
        first = np.zeros(3, F32)
        with pytest.raises(gw.InputError, match="tensor 1"):
            gw.decode(gw.encode([normal(3)] * 2), out=[first, wrong])
        assert not first.any()


@each("dtype", [F32, BF16])
def test_a_replicated_dtensor_works_and_a_sharded_one_says_what_to_pass(dtype):
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, x = init_device_mesh("cpu", (1,)), normal((4, 2), dtype)
        whole, split = (
            torch.nn.Parameter(DTensor.from_local(as_torch(np.zeros_like(x)), mesh, [placement]))
            for placement in (Replicate(), Shard(0))
        )
        assert gw.encode(gw.decode(gw.encode(x), out=whole)) == gw.encode(x)
        assert gw.encode(whole.to_local()) == gw.encode(x)
        for call in lambda: gw.encode(split), lambda: gw.decode(gw.encode(x), out=split):
            with pytest.raises(gw.InputError, match=r"to_local.*full_tensor"):
                call()
        gw.decode(gw.encode(x), out=split.to_local())
        assert gw.encode(split.full_tensor()) == gw.encode(x)
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_numpy_subclasses(tmp_path):
    x = normal((3, 3))
    mapped = np.memmap(tmp_path / "map", F32, "w+", shape=(3, 3))
    masked = np.ma.masked_array(np.zeros_like(x), np.eye(3, dtype=bool))
    for out in np.matrix(np.zeros_like(x)), np.matrix(np.zeros_like(x)).T, mapped, masked:
        assert gw.decode(gw.encode(x), out=out).tolist() == x.tolist()
    assert (tmp_path / "map").read_bytes() == x.tobytes()
    hard = np.ma.masked_array(np.zeros_like(x), np.eye(3, dtype=bool), hard_mask=True)
    with pytest.raises(gw.InputError, match="hard mask"):
        gw.decode(gw.encode(x), out=hard)
    assert not hard.data.any()


def test_a_mapping_that_makes_its_arrays_anew_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.zeros(3, F32))
    with np.load(tmp_path / "a.npz") as out, pytest.raises(gw.InputError, match="look-up"):
        gw.decode(gw.encode({"w": normal(3)}), out=out)


@st.composite
def layouts(draw):
    """An offset, a shape and strides, in elements, within 64 of them."""
    axes = draw(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=3))
    return draw(st.integers(0, 12)), tuple(n for n, _ in axes), tuple(s for _, s in axes)


@each("kind", ["numpy", "reversed", "torch"])
@given(views=st.lists(layouts(), min_size=1, max_size=3), agreeing=st.booleans())
def test_views_of_one_buffer_all_get_their_values_or_none_does(kind, views, agreeing):
    def view(flat, offset, shape, strides):
        if isinstance(flat, torch.Tensor):
            return flat.as_strided(shape, strides, offset)
        return as_strided(flat[offset:], shape, [s * flat.strides[0] for s in strides])

    memory = np.zeros(64, np.int64)
    flat = {"numpy": memory, "reversed": memory[::-1], "torch": torch.from_numpy(memory)}[kind]
    places = [view(np.arange(64), *layout).copy() for layout in views]
    values = [np.asarray(at + 1 + (0 if agreeing else 100 * n)) for n, at in enumerate(places)]
    out = [view(flat, *layout) for layout in views]
    must_differ = places if agreeing else [np.concatenate([at.ravel() for at in places])]
    if all(np.unique(at).size == at.size for at in must_differ):
        assert gw.encode(gw.decode(gw.encode(values), out=out)) == gw.encode(values)
    else:
        with pytest.raises(gw.GradwireError, match=r"overlap|shares memory"):
            gw.decode(gw.encode(values), out=out)
        assert not memory.any()


def test_tied_names_must_be_given_the_same_values():
    x, tied = normal(5), np.zeros(5, F32)
    for other in tied, torch.from_numpy(tied):
        out = {"first": np.zeros(5, F32), "emb": tied, "head": other}
        with pytest.raises(gw.MismatchError, match=r"'head'.*different values.*'emb'"):
            gw.decode(gw.encode({"first": x, "emb": x, "head": -x}), out=out)
        assert not tied.any() and not out["first"].any()
    gw.decode(gw.encode(dict.fromkeys(out, x)), out=out)
    assert_same(tied, x)


@each("codec", ["raw", "lossless"])
def test_out_may_lie_in_the_buffer_of_the_message(codec):
    tensors = [normal(500), normal(500, seed=1)]
    data = gw.encode(tensors, codec)
    for wrap in np.asarray, lambda x: Wrapper(torch.from_numpy(x)):
        buffer = np.frombuffer(bytearray(data.ljust(5000)), np.uint8)
        floats = buffer.view(F32)
        gw.decode(buffer[: len(data)], out=[wrap(floats[600:1100]), floats[:500]])
        assert_same([floats[600:1100], floats[:500]], tensors)


def test_out_may_hold_the_base_of_another_name():
    # Other encoders may mix differences with whole tensors. With no layers, the one is its base
    # and the other is zero.
    base, stream = {"a": normal(50), "b": normal(50, seed=1)}, io.BytesIO()
    chain = start_message(stream.write, Preamble(1, MAPPING), None, Base(base).digest)
    for number, name in enumerate(base):
        header = Header(BY_NAME["float32"], (50,), (), based=name == "b")
        chain.add(tensor_record(header, number, name.encode()))
    chain.end(2)
    expected = {"a": np.zeros(50, F32), "b": base["b"].copy()}
    out = {"a": base["b"], "b": base["a"]}
    assert_same(gw.decode(stream.getvalue(), base=base, out=out), expected)


@each("kind", [Wrapper, Rounding])
def test_a_wrapper_that_is_added_on_a_device_does_not_become_the_sum(kind):
    total = gw.Accumulator(torch.ones(2), on_device=True)
    total.add_tensors(kind(torch.ones(2)))
    total.add_tensors(torch.full((2,), 2.0**-20))
    assert type(total.sum()) is torch.Tensor and total.sum().tolist() == [1 + 2.0**-20] * 2


def test_a_wrapper_and_the_plain_tensor_inside_it_cannot_take_different_values():
    inner = torch.zeros(2)
    out = {"wrapper": Wrapper(inner), "plain": inner}
    gw.decode(gw.encode({"wrapper": torch.ones(2), "plain": torch.ones(2)}), out=out)
    assert inner.tolist() == [1, 1]
    with pytest.raises(gw.MismatchError, match="shares memory"):
        gw.decode(gw.encode({"wrapper": torch.ones(2), "plain": torch.zeros(2)}), out=out)
