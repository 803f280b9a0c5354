"""The real cache-dit skips the same steps of a patched pipeline as of a stock one."""

import pytest

import attnproc
from tests.common import assert_differs, assert_matches
from tests.pipelines import generate, no_sdpa, pipeline


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", ["flux", "cogvideox-5b"])
def test_cache_dit(name, order, device):
    cache_dit = pytest.importorskip("cache_dit", reason="needs cache_dit: pip install .[beside]")
    pipe, arguments = pipeline(name, device=device)
    arguments["num_inference_steps"] = 4
    plain = generate(pipe, arguments)

    def enable():
        config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=1.0)
        cache_dit.enable_cache(pipe, cache_config=config)

    enable()
    expected = generate(pipe, arguments)
    cache_dit.disable_cache(pipe)
    assert_differs(expected, plain)

    steps = [enable, lambda: attnproc.patch(pipe)]
    for step in steps if order == "before" else reversed(steps):
        step()
    try:
        with no_sdpa():
            assert_matches(generate(pipe, arguments), expected)
        assert attnproc.patch(pipe).components["transformer"].fused == 2
    finally:
        cache_dit.disable_cache(pipe)  # It replaces the `__call__` of the pipeline's class.
