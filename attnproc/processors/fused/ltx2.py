"""LTX-2: LTX-Video's layer, with tables for the keys too, a split or interleaved rotation, and a gate a head."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.transformers.transformer_ltx2 import (
    LTX2Attention,
    LTX2AudioVideoAttnProcessor,
    LTX2PerturbedAttnProcessor,
)
from torch import Tensor

from attnproc.processors.examples import DIM, HEADS, IMAGE, TEXT, WIDTH, tokens
from attnproc.processors.fused import ltx
from attnproc.processors.fused.parts import NORM_CODE, QK_NORMS, read_norms, read_rope
from attnproc.processors.fused.steps import Layer, project_out
from attnproc.settings import Settings
from attnproc_kernels.prologue import Rope

Tables = tuple[Tensor, Tensor] | None


class LTX2Processor(LTX2AudioVideoAttnProcessor):
    attnproc_settings: Settings
    inlines = (*NORM_CODE, (LTX2Attention, "prepare_attention_mask"))

    @staticmethod
    def examples() -> Iterator[tuple[Any, ...]]:
        interleaved = LTX2Attention(WIDTH, HEADS, HEADS, DIM)
        yield interleaved, tokens(2, IMAGE), None, None, (tokens(2, IMAGE), tokens(2, IMAGE))
        yield interleaved, tokens(2, IMAGE), tokens(2, TEXT), torch.empty(2, 1, TEXT)
        split = LTX2Attention(WIDTH, HEADS, HEADS, DIM, rope_type="split", apply_gated_attention=True)
        tables = [[torch.empty(2, HEADS, length, DIM // 2)] * 2 for length in (IMAGE, TEXT)]
        yield split, tokens(2, IMAGE), tokens(2, TEXT), None, *tables

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Tables = None,
        key_rotary_emb: Tables = None,
    ) -> Tensor:
        call = attn, hidden_states, encoder_hidden_states, attention_mask, query_rotary_emb, key_rotary_emb
        out = _run_layer(self.attnproc_settings, *call)
        return super().__call__(*call) if out is None else out


class LTX2PerturbedProcessor(LTX2PerturbedAttnProcessor):
    """Every layer of a model with spatio-temporal guidance has it. The few calls that it perturbs go to the twin."""

    attnproc_settings: Settings
    inlines = LTX2Processor.inlines
    examples = staticmethod(LTX2Processor.examples)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Tables = None,
        key_rotary_emb: Tables = None,
        perturbation_mask: Tensor | None = None,
        all_perturbed: bool | None = None,
    ) -> Tensor:
        call = attn, hidden_states, encoder_hidden_states, attention_mask, query_rotary_emb, key_rotary_emb
        out = None if perturbation_mask is not None or all_perturbed else _run_layer(self.attnproc_settings, *call)
        return super().__call__(*call, perturbation_mask, all_perturbed) if out is None else out


def _run_layer(
    settings: Settings,
    attn: Any,
    x: Tensor,
    context: Tensor | None,
    mask: Tensor | None,
    q_tables: Tables,
    k_tables: Tables,
) -> Tensor | None:
    """None if the call is one for the twin."""
    context = x if context is None else context
    if not ltx.is_usual(attn, LTX2Attention, x, context, mask):
        return None
    q_rope = k_rope = None
    if q_tables is not None:
        q_rope = _read_rope(attn, q_tables, x)
        k_rope = _read_rope(attn, q_tables if k_tables is None else k_tables, context)
        if q_rope is None or k_rope is None:
            return None
    if (norms := read_norms(attn, QK_NORMS, x.device, across_heads=q_rope is not None and q_rope.split)) is None:
        return None

    logits = None if attn.to_gate_logits is None else attn.to_gate_logits(x)
    out = ltx.attend_to(Layer(attn, settings, norms, (attn.heads, -1)), x, context, mask, q_rope, k_rope)
    if logits is not None:
        out = out * (2 * logits.sigmoid())[..., None]
    return project_out(attn, out.flatten(2))


def _read_rope(attn: Any, tables: tuple[Tensor, Tensor], x: Tensor) -> Rope | None:
    if attn.rope_type == "interleaved":
        return ltx.read_wide_rope(tables, x, attn.inner_dim)
    # Split tables are [batch, heads, tokens, dim / 2], with heads that need not be the layer's.
    if attn.rope_type != "split" or any(table.dim() != 4 for table in tables):
        return None
    by_token = [table.transpose(1, 2) for table in tables]  # As they lie in memory.
    if any(t.shape[:2] != x.shape[:2] or 2 * t.shape[2] * t.shape[3] != attn.inner_dim for t in by_token):
        return None
    return read_rope([table.flatten(0, 1) for table in by_token], x.shape[0] * x.shape[1], x.device, split=True)


PROCESSORS = (LTX2Processor, LTX2PerturbedProcessor)
