import json
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attnproc.cli.shapes import Shape
from benchmarks.denoisers import calls
from benchmarks.denoisers.masks import Mask
from benchmarks.denoisers.recorder import Recorder

PLACES = torch.arange(30)
REAL = (PLACES < 5) | (PLACES >= 12)
MASKS = {
    "padding": torch.where(REAL, 0, -torch.inf).repeat(2, 3, 1, 1),
    "padded-pairs": (REAL[:, None] & REAL).bfloat16()[None, None],
    "segments": (REAL[:, None] == REAL).expand(2, 3, 30, 30),
    "causal": ((PLACES[:, None] >= PLACES) & REAL)[None, None],
    "window": ((PLACES[:, None] - PLACES).abs() <= 4)[None, None],
}


@pytest.mark.parametrize("pattern", MASKS)
def test_a_saved_call_gives_back_its_mask(pattern, tmp_path):
    x, mask = torch.empty(2, 3, 30, 8), MASKS[pattern]
    shape = calls.shape_of(x, x, x, mask, False)
    calls.write(tmp_path / "calls.json", {"denoisers": 1}, {shape: {"Model": 2}})
    assert calls.read(tmp_path / "calls.json") == {shape: {"Model": 2}}
    rebuilt = shape.draw(torch.device("cpu"), mask.dtype if mask.is_floating_point() else torch.float32).mask
    assert shape.change.pattern == pattern and Mask.of(rebuilt) == shape.change
    torch.testing.assert_close(rebuilt, mask, rtol=0, atol=0)


def test_masks_keep_their_values_beside_activations_that_have_none():
    x = torch.empty(1, 2, 30, 8, device="meta")
    with Recorder() as recorder:
        mask = torch.cat([torch.ones(10, dtype=torch.bool, device=x.device), REAL[:20].to(x.device)])
        scaled_dot_product_attention(x, x, x * torch.ones(8), mask)
        scaled_dot_product_attention(x, x[:, :, mask], x[:, :, : mask.sum()], is_causal=True)
    masked, cut = recorder.calls
    assert masked.change == Mask("bool", (1, 1, 1, 30), "k", "padding", ((15, 22),))
    assert cut == Shape(1, 2, 30, 23, 8, causal=True)


def test_the_committed_calls_are_what_recording_gives(tmp_path):
    saved = json.loads(calls.RECORDED.read_bytes())
    if pytest.importorskip("diffusers").__version__ != saved["diffusers"]:
        pytest.skip("the calls were recorded with another release of diffusers")
    from benchmarks.denoisers.recording import exported_denoisers, record

    assert record(["PRXTransformer2DModel", "UNet1DModel"], tmp_path / "calls.json") == 0
    ((shape, models),) = calls.read(tmp_path / "calls.json").items()
    committed = calls.read(calls.RECORDED)
    assert (shape.queries, shape.keys, shape.change.padding) == (1024, 1280, ((40, 256),))
    assert committed[shape] == models
    assert [*json.loads((tmp_path / "calls.json").read_bytes())["left_out"]] == ["UNet1DModel"]
    assert {name for models in committed.values() for name in models} | {*saved["left_out"]} == {*exported_denoisers()}


def test_every_call_has_a_name_and_only_huge_ones_are_cut():
    timed = zip(calls.read(calls.RECORDED), calls.CALLS.values(), strict=True)
    cut = {shape: smaller for shape, smaller in timed if smaller != shape}
    assert cut
    for shape, smaller in cut.items():
        assert shape.flops(False) > calls.MOST_FLOPS
        assert smaller.batch * smaller.heads * smaller.queries >= calls.FEWEST_QUERIES
        assert smaller.heads * (shape.kv_heads or shape.heads) == shape.heads * (smaller.kv_heads or smaller.heads)
        assert replace(smaller, batch=shape.batch, heads=shape.heads, kv_heads=shape.kv_heads) == shape
