import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from smidgen.weights import DenseWeight, IntWeight, concat, pack_codes


@st.composite
def int_weights(draw):
    bits, inputs = draw(st.sampled_from([4, 8])), draw(st.integers(1, 600))
    size = draw(st.sampled_from([32, 64, 128, 256]) | st.integers(5, 600))
    torch.manual_seed(draw(st.integers(0, 99)))
    groups = (torch.randperm(inputs) if draw(st.booleans()) else torch.arange(inputs)) // size
    codes, zeros = (torch.randint(2**bits, (3, width), dtype=torch.uint8) for width in (inputs, int(groups.max()) + 1))
    return IntWeight(pack_codes(codes, bits), torch.rand(zeros.shape).half(), zeros, groups, bits)


@settings(deadline=None, derandomize=True)
@given(int_weights(), st.booleans())
def test_sorting_by_group_keeps_the_map(weight, drop_some):
    if drop_some:
        weight = weight.take_in(torch.randperm(weight.shape[1])[: weight.shape[1] // 2 + 1])
    regular, order = weight.sorted_by_group()
    assert regular.group_size in (16, 32, 64, 128)
    identity = torch.eye(weight.shape[1])
    assert torch.equal(regular.dequantize() @ (identity if order is None else identity[order]), weight.dequantize())


@settings(deadline=None, derandomize=True)
@given(int_weights())
def test_index_operations_match_the_dense_ones(weight):
    dense, outputs, inputs = (
        DenseWeight(weight.dequantize()),
        torch.tensor([2, 0]),
        torch.randint(weight.shape[1], (7,)),
    )
    results = [concat([each, each.take_out(outputs)]).take_in(inputs).dequantize() for each in (weight, dense)]
    assert torch.equal(*results)
    assert concat([weight, dense]) is None


def test_quantizing_keeps_zeros_and_one_sided_groups():
    values = torch.stack([torch.zeros(130), torch.linspace(1, 2, 130), -torch.linspace(1, 2, 130)])
    torch.testing.assert_close(IntWeight.quantize(values, 8).dequantize(), values, atol=2 / 255, rtol=0)
