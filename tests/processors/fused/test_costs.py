"""What the fused processors do not spend: copies after attention, and memory."""

import weakref
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._pytree import tree_leaves

from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import half_dtype
from attnproc.ops.attention import binding
from attnproc.ops.attention.function import attend
from attnproc.processors.fused import ltx, steps, unet
from attnproc_kernels.attention.problem import WORKSPACE
from tests.pipelines import FAMILIES as MAIN_FAMILIES
from tests.pipelines import predict
from tests.processors.fused.models import FAMILIES, denoiser, patched, real_head_dim, with_lora
from tests.processors.layers import pair

COPIES = {"aten::copy_", "aten::clone", "aten::cat", "aten::_to_copy"}


def copies_before_output_projections(model, inputs):
    """For each output projection, the copies from the end of the last attention call up to its matrix product."""
    for name, module in model.named_modules():
        if name.endswith(("to_out.0", "to_add_out")):
            module.forward = record_function("projection")(module.forward)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        predict(model, inputs)
    events = profiler.events()

    def starts(names, begin, end):
        return sorted(e.time_range.start for e in events if e.name in names and begin <= e.time_range.start < end)

    counts = []
    for span in (event.time_range for event in events if event.name == "projection"):
        attended = max(e.time_range.end for e in events if e.name == "attention" and e.time_range.end <= span.start)
        products = [e.time_range for e in events if e.name in ("aten::addmm", "aten::mm", "aten::bmm")]
        product = min(p.start for p in products if p.start >= span.start)
        # On a CPU, addmm itself copies its bias.
        copies = [t for t in starts(COPIES, attended, product) if not any(p.start <= t < p.end for p in products)]
        counts.append(len(copies))
    return counts


@pytest.mark.parametrize("trainable", [False, True], ids=["frozen", "trainable"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", [*MAIN_FAMILIES, "sd3", "qwen-image", "auraflow", "z-image", "hunyuan-video"])
def test_nothing_is_copied_between_attention_and_the_output_projections(device, monkeypatch, name, batch, trainable):
    monkeypatch.setattr(steps, "attend", record_function("attention")(attend))
    monkeypatch.setattr(unet, "attend_merged", record_function("attention")(unet.attend_merged))
    stock, inputs = denoiser(name, batch=batch, device=device)
    counts = copies_before_output_projections(patched(stock).requires_grad_(trainable), inputs)
    assert counts and not any(counts)


def test_the_profile_shows_the_copy_that_stock_makes(device, monkeypatch):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_function("attention")(sdpa))
    assert any(copies_before_output_projections(*denoiser("flux", batch=2, device=device)))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", ["chroma", "ltx"])
def test_attention_reads_the_mask_that_the_model_gave_the_layer(device, monkeypatch, name, batch):
    given, read = [], []

    def recording(q, k, v, settings, mask, **options):
        read.append(mask)
        return attend(q, k, v, settings, mask, **options)

    for module in (steps, ltx):
        monkeypatch.setattr(module, "attend", recording)
    stock, inputs = denoiser(name, batch=batch, device=device)
    ours = patched(stock, "chunked")
    read.clear()  # Of the comparison with the stock processor.
    for layer in (module for module in ours.modules() if hasattr(module, "processor")):
        layer.register_forward_pre_hook(lambda *call: given.append(call[2].get("attention_mask")), with_kwargs=True)
    predict(ours, inputs)

    def storages(masks):
        return {mask.untyped_storage().data_ptr() for mask in masks if mask is not None}

    assert storages(read) == storages(given) != set()


def inputs_of_attention(monkeypatch, name, device):
    """q, k, v and the mask of one layer's calls."""
    ours, calls = pair(name, device, "chunked")[1], []

    def recording(q, k, v, settings, mask, **options):
        calls.append((q, k, v, mask))
        return attend(q, k, v, settings, mask, **options)

    monkeypatch.setattr(steps, "attend", recording)
    ours()
    return calls


def test_grouped_heads_are_not_repeated(device, monkeypatch):
    ((q, k, v, _),) = inputs_of_attention(monkeypatch, "krea2", device)
    assert (q.shape[2], k.shape[2], v.shape[2]) == (4, 2, 2)


def test_hunyuan_video_15_attends_under_a_key_mask(device, monkeypatch):
    calls = inputs_of_attention(monkeypatch, "hunyuan-video-1.5", device)
    assert calls and all(mask.shape == (2, 1, 1, k.shape[1]) and mask.dtype == torch.bool for _, k, _, mask in calls)


@pytest.mark.parametrize("name", ["z-image", "ltx2", "ltx2-gated", "krea2"])
@pytest.mark.usefixtures("without_gradients")
def test_the_prologue_gets_projections_and_tables_that_were_not_copied(device, monkeypatch, name):
    ours, streams, outputs = pair(name, device, "chunked")[1], [], []
    for projection in ours.attn.to_q, ours.attn.to_k:
        projection.register_forward_hook(lambda module, args, out: outputs.append(out))
    monkeypatch.setattr(steps, "prologue", lambda stream, settings: streams.append(stream) or stream.x)
    ours()
    given = {x.data_ptr() for x in tree_leaves((outputs, ours.args, ours.kwargs)) if isinstance(x, torch.Tensor)}
    read = [tensor for x, _, rope in streams for tensor in (x, rope.cos, rope.sin)]
    assert len(read) == 6 and all(x.is_contiguous() and x.data_ptr() in given for x in read)


def peak_bytes(step):
    step()
    return Stopwatch(torch.device("cuda"), 0).peak_memory(step)


def bytes_of_second_statistics(step):
    """SDPA saves one number a query and head, and we save two. The most that our second ones take at one time."""
    alive, most, forward = [], 0, binding.forward

    def recording(*call):
        nonlocal most
        results = forward(*call)
        if (stats := results[1]) is not None:
            alive.append(weakref.ref(stats.untyped_storage()))
            most = max(most, sum(storage.nbytes() // 2 for each in alive if (storage := each()) is not None))
        return results

    with mock.patch.object(binding, "forward", recording):
        step()
    return most


def test_the_second_statistics_of_one_checkpointed_block_are_held_at_a_time(device):
    stock, inputs = denoiser("wan", device=device)
    with_lora(stock).enable_gradient_checkpointing()
    ours = patched(stock)
    batch, heads, queries, calls_a_block = 2, stock.config.num_attention_heads, 32, 2
    held = bytes_of_second_statistics(lambda: predict(ours, inputs).sum().backward())
    assert held == 4 * batch * heads * queries * calls_a_block


@pytest.mark.gpu
@pytest.mark.parametrize("training", [False, True], ids=["inference", "lora"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", FAMILIES)
def test_peak_memory_is_stocks_and_the_second_statistic_and_the_workspace_at_most(device, name, batch, training):
    head_dim, dtype = real_head_dim(name), half_dtype(device, torch.bfloat16)
    stock, inputs = denoiser(name, head_dim=head_dim, batch=batch, size=32, device=device, dtype=dtype)
    if training:
        with_lora(stock).enable_gradient_checkpointing()

    def step(model):
        with torch.set_grad_enabled(training):
            out = predict(model, inputs)
        if training:
            out.sum().backward()

    ours = patched(stock)
    peak = peak_bytes(lambda: step(ours))
    # These calls are so small that each takes all of its dS at once, which is then a quarter of the workspace at most.
    allowed = bytes_of_second_statistics(lambda: step(ours)) + training * WORKSPACE // 4
    assert peak <= peak_bytes(lambda: step(stock)) + allowed
