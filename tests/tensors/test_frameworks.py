"""NumPy, torch and DLPack, going in and coming out."""

import numpy as np
import pytest
from samples import BF16, DTYPES, F32, any_bits, assert_same, each, normal, through

import gradwire as gw

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")


def as_torch(x, torch):
    flat = torch.tensor(x.ravel().view(np.uint8))
    return flat.view(getattr(torch, x.dtype.name)).reshape(x.shape)


def bytes_of(tensor, torch):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@each("dtype", DTYPES)
def test_every_dtype_crosses_between_numpy_and_torch(dtype, torch):
    for shape in (), (5, 7):
        x = any_bits(shape, dtype)
        tensor, data = as_torch(x, torch), gw.encode(x)
        assert gw.encode(tensor) == data
        assert gw.encode(tensor.t()) == gw.encode(x.T)
        outs = torch.zeros_like(tensor), torch.zeros(shape[::-1], dtype=tensor.dtype).t()
        found = [gw.decode(data, framework="torch"), gw.decode(data, like=tensor)]
        for back in found + [gw.decode(data, out=out) for out in outs]:
            assert (back.dtype, back.shape) == (tensor.dtype, shape)
            assert bytes_of(back, torch) == x.tobytes()
    empty = torch.empty((3, 0), dtype=tensor.dtype)
    assert gw.decode(gw.encode(empty), framework="torch").shape == (3, 0)
    assert gw.decode(gw.encode(empty), out=empty) is empty


def test_like_gives_each_tensor_the_kind_of_its_model(torch):
    like = {"t": torch.zeros(3), "n": np.zeros(3, F32), "m": torch.zeros(3, device="meta")}
    back = gw.decode(gw.encode(dict.fromkeys(like, normal(3))), like=like)
    assert [type(x) for x in back.values()] == [torch.Tensor, np.ndarray, torch.Tensor]
    assert back["m"].tolist() == normal(3).tolist()


def test_lazy_conjugates_negations_and_expansions_are_resolved(torch):
    z = torch.tensor([1 + 2j, 3 - 4j])
    for view in z.conj(), z.conj().imag, z.real.expand(3, 2):
        assert through(view, "raw").tolist() == view.tolist()
    out = torch.zeros(2, dtype=z.dtype).conj()
    assert gw.decode(gw.encode(z), out=out).tolist() == z.tolist()
    with pytest.raises(gw.InputError, match="overlap"):
        gw.decode(gw.encode(torch.ones(3, 2)), out=torch.zeros(2).expand(3, 2))


def test_autograd_notices_a_parameter_that_was_decoded_into(torch):
    weight = torch.nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    gw.decode(gw.encode(normal(3)), out=weight)
    assert weight.tolist() == normal(3).tolist()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_with_no_readable_values_are_input_errors(torch):
    for tensor in torch.zeros(3, device="meta"), torch.empty(3, dtype=torch.uint3):
        with pytest.raises(gw.InputError, match="'t'"):
            gw.encode({"t": tensor})


@each("dtype", DTYPES)
def test_sparse_coo_of_every_dtype(dtype, torch):
    values, expected = any_bits(3, dtype), np.zeros((2, 3), dtype)
    expected[[1, 0, 1], [2, 1, 0]] = values
    indices = torch.tensor([[1, 0, 1], [2, 1, 0]])
    tensor = torch.sparse_coo_tensor(indices, as_torch(values, torch), (2, 3))
    assert_same(through(tensor, "raw"), expected)


def test_an_embedding_gradient_stays_sparse_and_repeats_are_summed(torch):
    embedding = torch.nn.Embedding(1000, 4, sparse=True)
    embedding(torch.tensor([7, 900, 7])).sum().backward()
    grad = embedding.weight.grad
    back = gw.decode(gw.encode(grad), dense=False, framework="torch")
    assert back.indices.tolist() == [28, 29, 30, 31, 3600, 3601, 3602, 3603]
    assert torch.equal(back.to_dense(), grad.to_dense())
    assert not grad.is_coalesced()


def test_other_sparse_layouts_and_shapes(torch):
    dense = torch.tensor([[0, 1.5], [2, 0]])
    for tensor in dense.to_sparse_csr(), (dense * 0).to_sparse(), torch.tensor(3.0).to_sparse():
        assert through(tensor, "raw").tolist() == tensor.to_dense().tolist()


@each("index", [[[0], [3]], [[-1], [0]], [[2], [0]]])
def test_torch_does_not_check_sparse_indices_but_encode_does(index, torch):
    tensor = torch.sparse_coo_tensor(index, [1.0], (2, 3), check_invariants=False)
    with pytest.raises(gw.InputError, match="outside"):
        gw.encode(tensor)


def test_a_selection_made_in_torch(torch):
    x = torch.tensor(normal(100))
    indices = x.abs().topk(10).indices
    data = gw.encode(gw.Sparse(indices.int(), x[indices], x.shape), "affine(bits=8)")
    assert data == gw.encode(x, "topk(k=10) + affine(bits=8)")


def test_dlpack(torch):
    x, narrow = normal((3, 4)), normal(5, BF16)
    assert gw.encode(OnlyDLPack(x.T)) == gw.encode(x.T)
    assert gw.encode(OnlyDLPack(as_torch(narrow, torch))) == gw.encode(narrow)
    assert_same(gw.decode(gw.encode(x), like=OnlyDLPack(x)), x)


def test_an_array_that_dlpack_cannot_export_is_read_while_torch_is_loaded(torch):
    class OnSeveralDevices:
        def __dlpack__(self, **options):
            raise BufferError("only an array on one device can be exported")

        def __array__(self, dtype=None, copy=None):
            return x

    x = normal((3, 4), BF16)
    assert gw.encode(OnSeveralDevices()) == gw.encode(x)
    assert_same(gw.decode(gw.encode(x), like=OnSeveralDevices()), x)
