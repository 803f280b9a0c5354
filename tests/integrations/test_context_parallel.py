"""A patched Flux model on two gloo ranks, against the stock model in one process."""

from unittest import mock

import pytest
import torch
from diffusers import ContextParallelConfig
from diffusers.models import attention_dispatch

import attnproc
from attnproc.integrations import context_parallel, diffusers_private
from attnproc.runtime import autotune
from attnproc.settings import Settings
from tests.pipelines import TEXT_WIDTH, denoiser, no_sdpa, predict
from tests.ranks import RANKS, cpu_as_accelerator, on_two_ranks

MODES = {"ulysses": {"ulysses_degree": RANKS}, "ring": {"ring_degree": RANKS}}
RUNS = [(mode, backend) for mode in MODES for backend in ("auto", "triton")]
if torch.cuda.is_available():  # The ranks are on the CPU, where the kernels run only in the interpreter.
    RUNS = [(mode, "auto") for mode in MODES]
RUNS += [("ring", "torch"), ("ring", "fastest")]


def flux():
    model, inputs = denoiser("flux", batch=1)
    # The text has to divide among the ranks as well.
    return model, inputs | {"encoder_hidden_states": torch.randn(1, 8, TEXT_WIDTH), "txt_ids": torch.zeros(8, 3)}


def step(model, inputs):
    """Cloning turns the result of a collective into a plain tensor, which can be saved."""
    out = predict(model, inputs)
    out.square().mean().backward()
    return {"out": out.detach().clone()} | {name: weight.grad for name, weight in model.named_parameters()}


def padded_qkv():
    torch.manual_seed(0)
    return torch.randn(3, 2, 10, 4, 8), torch.rand(2, 1, 1, 10) < 0.6


def attend(qkv, config, **options):
    return context_parallel.attend(*qkv, Settings(), **options, parallel_config=config)


def torch_wins(candidates, device):
    return {name: 1.0 if name.startswith("torch") else 2.0 for name in candidates}


@mock.patch.object(autotune, "_benchmark", torch_wins)
def work(rank):
    results, configs = {}, {}
    for mode, backend in RUNS:
        model, inputs = flux()
        if backend == "auto":  # Patched before parallelism is enabled, and otherwise after.
            attnproc.patch(model)
        with cpu_as_accelerator():
            model.enable_parallelism(config=ContextParallelConfig(**MODES[mode]))
        if backend != "auto":
            attnproc.patch(model, backend=backend)
        with no_sdpa():
            results[mode, backend] = step(model, inputs)
            with torch.no_grad():
                results[mode, backend, "inference"] = predict(model, inputs).clone()
        configs[mode] = model._parallel_config

    qkv, mask = padded_qkv()
    own_qkv, own_mask = qkv.chunk(RANKS, 2)[rank], mask.chunk(RANKS, 3)[rank]
    results["masked"] = [attend(own_qkv, configs["ulysses"], mask=given) for given in (mask, own_mask)]
    for message, mode, changes in [
        ("mask", "ring", {"mask": own_mask}),
        ("gradient", "ulysses", {"mask": mask.float().requires_grad_()}),
        ("dropout", "ulysses", {"dropout_p": 0.1}),
        ("Causal", "ring", {"causal": True}),
    ]:
        with pytest.raises(ValueError, match=message):
            attend(own_qkv, configs[mode], **changes)
    with pytest.raises(TypeError, match="scale"):
        attend(own_qkv, configs["ulysses"], scale=torch.ones((), requires_grad=True))
    for config in configs.values():
        out = attend(leaf := own_qkv.clone().requires_grad_(), config)
        with pytest.raises(NotImplementedError, match="second derivative"):
            torch.autograd.grad(out.sum(), leaf, create_graph=True)
    return results


@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    ranks = on_two_ranks(work, tmp_path)
    expected = step(*flux())
    for run in RUNS:
        # Every rank gets the whole output, and the gradients that its own tokens cause.
        summed = {name: sum(results[run][name] for results in ranks) for name in expected}
        torch.testing.assert_close(summed | {"out": ranks[1][run]["out"]}, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(ranks[0][(*run, "inference")], expected["out"], rtol=1e-4, atol=1e-5)

    qkv, mask = padded_qkv()
    for parts in zip(*(results["masked"] for results in ranks), strict=True):
        torch.testing.assert_close(torch.cat(parts, 1), attnproc.attention(*qkv, mask=mask, backend="chunked"))


def test_a_diffusers_without_the_engine_is_named(monkeypatch):
    assert diffusers_private.context_parallel_obstacle() is None
    monkeypatch.delattr(attention_dispatch, "_templated_context_parallel_attention")
    assert "_templated_context_parallel_attention" in diffusers_private.context_parallel_obstacle()
