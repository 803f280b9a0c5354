import pytest
import torch

from attnproc.ops.swiglu.function import join_swiglu
from attnproc.settings import Settings
from attnproc_kernels import swiglu

TRITON = Settings("triton")


def expected(attended, mlp):
    gate, value = mlp.double().chunk(2, -1)
    return torch.cat([attended.double(), gate / (1 + (-gate).exp()) * value], -1).to(mlp.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("width", "gate_width"), [(8, 8), (2056, 24), (64, 4104)])
def test_the_kernel_joins_a_slice_of_the_packed_projection(device, dtype, width, gate_width):
    attended = torch.randn(2, 3, width).to(device, dtype)
    mlp = (torch.randn(2, 3, 3 * width + 2 * gate_width) * 30).to(device, dtype)[..., 3 * width :]
    assert swiglu.supports(attended, mlp)
    result = join_swiglu(attended, mlp, TRITON)
    assert torch.equal(result, swiglu.forward(attended, mlp))
    torch.testing.assert_close(result, expected(attended, mlp))


@pytest.mark.parametrize("view", [lambda x: x[..., 1:33], lambda x: x[..., :30], lambda x: x[..., ::2]])
def test_other_layouts_are_left_to_torch(device, view):
    attended, mlp = torch.randn(2, 3, 8, device=device), view(torch.randn(2, 3, 64, device=device))
    assert not swiglu.supports(attended, mlp)
    torch.testing.assert_close(join_swiglu(attended, mlp, TRITON), expected(attended, mlp))


def test_gradients_flow(device):
    attended, mlp = torch.randn(2, 3, 8, device=device), torch.randn(2, 3, 16, device=device, requires_grad=True)
    ours, exact = (
        torch.autograd.grad(y.sum(), mlp) for y in (join_swiglu(attended, mlp, TRITON), expected(attended, mlp))
    )
    torch.testing.assert_close(ours, exact)
