"""Whole pipelines on the GPU's kernels in half precision, and CUDA graphs."""

import pytest
import torch

import attnproc
from attnproc import dispatch
from tests.common import denoiser_of
from tests.pipelines import FAMILIES, cast, denoiser, generate, no_sdpa, pipeline, predict

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_gradients")]
HEAD_DIMS = {"sd": 64, "sd35": 64, "flux": 128, "cogvideox-5b": 64}
SIZE = 20  # Over 320 keys, below which "auto" prefers the portable kernels for so small a call.


def assert_as_exact_as_stock(ours, stock, exact):
    ours_error, stock_error = ((x.float() - exact).square().mean().sqrt() for x in (ours, stock))
    assert ours_error <= 1.5 * stock_error


@pytest.mark.hopper
@pytest.mark.parametrize("name", FAMILIES)
def test_pipelines_run_on_the_tuned_kernels(name, device):
    pipe, arguments = pipeline(name, head_dim=HEAD_DIMS[name], size=SIZE, device=device, dtype=torch.bfloat16)
    noise = {"latents": first_latents(pipe, arguments)}
    stock = generate(pipe, arguments, **noise)

    attnproc.patch(pipe)
    dispatch.forget()
    with no_sdpa():
        ours = generate(pipe, arguments, **noise)
    assert "hopper" in dispatch.backends_used() and "chunked" not in dispatch.backends_used()

    attnproc.patch(denoiser_of(pipe), backend="hopper")
    with no_sdpa():
        forced = generate(pipe, arguments, **noise)

    attnproc.unpatch(pipe)
    for model in pipe.components.values():
        if isinstance(model, torch.nn.Module):
            cast(model, device, torch.float32)
    exact = generate(pipe, arguments, latents=noise["latents"].float())
    assert_as_exact_as_stock(ours, stock, exact)
    assert_as_exact_as_stock(forced, stock, exact)


def first_latents(pipe, arguments):
    """Noise of the right shape. Drawn by the pipeline, it would differ between dtypes."""
    return torch.randn_like(generate(pipe, arguments, output_type="latent", num_inference_steps=1))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.not_on_turing
def test_reduce_overhead_replays_cuda_graphs(name, device):
    torch.compiler.reset()
    model, inputs = denoiser(name, head_dim=HEAD_DIMS[name], size=SIZE, device=device, dtype=torch.bfloat16)
    exact_model, _ = denoiser(name, head_dim=HEAD_DIMS[name], size=SIZE, device=device, dtype=torch.bfloat16)
    cast(exact_model, device, torch.float32)
    steps = [inputs | {"encoder_hidden_states": torch.randn_like(inputs["encoder_hidden_states"])} for _ in range(4)]
    stock = [predict(model, step) for step in steps]

    attnproc.patch(model)
    dispatch.forget()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for step, stock_output in zip(steps, stock, strict=True):  # Warm up, record, and replay twice.
        torch.compiler.cudagraph_mark_step_begin()
        ours = predict(compiled, step).clone()
        exact = predict(exact_model, torch.utils._pytree.tree_map(torch.Tensor.float, step))
        assert_as_exact_as_stock(ours, stock_output, exact)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    assert dispatch.backends_used() and "chunked" not in dispatch.backends_used()
