"""The real ParaAttention and cache-dit split a patched model's tokens over two ranks, against stock in one process."""

import importlib.util

import pytest
import torch

import attnproc
from tests.common import assert_matches
from tests.pipelines import TEXT_WIDTH, denoiser, no_sdpa, predict
from tests.ranks import RANKS, cpu_as_accelerator, on_two_ranks

ORDERS = ("before", "after")


def needs(package):
    """Only the ranks import it, since it changes diffusers for the whole process."""
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}: pip install .[beside]")


def model_of(name):
    """The text has to divide among the ranks as well."""
    model, inputs = denoiser(name, batch=1)
    inputs["encoder_hidden_states"] = torch.randn(1, 8, TEXT_WIDTH)
    return model, inputs | ({"txt_ids": torch.zeros(8, 3)} if name == "flux" else {})


@torch.no_grad()
def split_runs(names, split):
    """(output, report) for each model, split before and after `patch`."""
    # Patched up front, so that for one of the runs the library finds every class as diffusers made it.
    models = {(name, order): model_of(name) for order in reversed(ORDERS) for name in names}
    for (_, order), (model, inputs) in models.items():
        if order == "after":
            attnproc.patch(model)
            predict(model, inputs)
    results = {}
    for (name, order), (model, inputs) in models.items():
        split(model)
        if order == "before":
            attnproc.patch(model)
        attnproc.dispatch.forget()
        with no_sdpa():
            out = predict(model, inputs).clone()
        assert attnproc.dispatch.backends_used()
        results[name, order] = out, str(attnproc.patch(model))
    return results


def assert_like_one_process(ranks, said):
    for results in ranks:
        assert results
        for (name, _), (out, report) in results.items():
            assert_matches(out, predict(*model_of(name)))
            assert said in report


def with_para_attention(rank):
    from para_attn.context_parallel import init_context_parallel_mesh
    from para_attn.context_parallel.diffusers_adapters.cogvideox import parallelize_transformer

    mesh = init_context_parallel_mesh("cpu", max_batch_dim_size=1, max_ring_dim_size=1)
    return split_runs(["cogvideox-5b"], lambda model: parallelize_transformer(model, mesh=mesh))


@needs("para_attn")
def test_para_attention(tmp_path):
    assert_like_one_process(on_two_ranks(with_para_attention, tmp_path), "intercepted by para_attn")


def with_cache_dit(rank):
    import cache_dit

    def split(model):
        with cpu_as_accelerator():
            cache_dit.enable_cache(model, parallelism_config=cache_dit.ParallelismConfig(ulysses_size=RANKS))

    return split_runs(["cogvideox-5b", "flux"], split)


@needs("cache_dit")
def test_cache_dit(tmp_path):
    assert_like_one_process(on_two_ranks(with_cache_dit, tmp_path), "replaced by code from cache_dit")
