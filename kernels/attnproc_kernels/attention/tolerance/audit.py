"""Check each head's finished output on the queries that are likeliest to be wrong, and make it exact if that fails.

A query whose weight lies in a few keys is wholly wrong if its block-sparse list lacks them. Before the block-sparse
pass nothing tells it from the others, since pooling hides those keys from all queries alike. Afterwards it stands out:
its kept tiles gave it far less weight than usual, so the pooled keys have a far larger share of its row sum.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.tolerance import draws, tokens
from attnproc_kernels.attention.tolerance.cut import EXACT, QUANTISED, quantisation_error, typical_norm
from attnproc_kernels.attention.tolerance.draws import SPLITS
from attnproc_kernels.attention.tolerance.probes import position_of


@triton.jit
def probe_output(q, k, v, mask, order, routes, drawn, split_o, split_lse, params, C: tl.constexpr):
    """Exact attention for the draws."""
    head, split = tokens.locate(SPLITS)
    if tl.load(routes + head) != EXACT:
        positions = tl.load(drawn + head * C.draws + tl.arange(0, C.draws))
        rows = tokens.rows_at(order, tokens.first_query(params, head), params.queries, positions)
        queries = tokens.load(tokens.queries_of(q, params, head), rows, C)
        keys, values = tokens.keys_of(k, params.k, params, head), tokens.keys_of(v, params.v, params, head)
        draws.attend(queries, params.scale_log2, keys, values, mask, split_o, split_lse, head, params, head, split, C)


@triton.jit
def measure_output(order, routes, drawn, split_o, split_lse, out, drawn_errors, params, C: tl.constexpr):
    """One draw's squared error."""
    head, draw = tokens.locate(C.draws)
    if tl.load(routes + head) != EXACT:
        index, output = head * C.draws + draw, tokens.of_output(out, params, head, C)
        row = tokens.rows_at(order, tokens.first_query(params, head), params.queries, tl.load(drawn + index))
        error = tl.load(output.start + row * output.stride + tl.arange(0, C.dim)).to(tl.float32)
        error -= draws.combine_splits(split_o, split_lse, head, draw, C)
        tl.store(drawn_errors + index, tl.sum(error * error))


@triton.jit
def _weighted_sum(errors, positions, importances, mean_importances, params, head, C: tl.constexpr):
    """Multiple importance sampling: a query's error is divided by how often the probes and draws together pick it."""
    densities = draws.densities_of(importances, mean_importances, params, head, positions, C)
    return tl.sum(errors / (C.probes + C.draws * densities))


@triton.jit
def judge_heads(
    errors,
    norms,
    quant_errors,
    quant_norms,
    importances,
    mean_importances,
    drawn,
    drawn_errors,
    routes,
    cuts,
    outcome,
    params,
    C: tl.constexpr,
):
    """Estimate a head's error from both the probes and the draws. In `outcome` this replaces the probes' estimate."""
    head, _ = tokens.locate(1)
    route = tl.load(routes + head)
    if route != EXACT:
        probes, index = tl.arange(0, C.probes), head * C.draws + tl.arange(0, C.draws)
        norm, quant_error = typical_norm(norms, head, C.probes, C), tl.zeros([], tl.float32)
        if quant_errors is not None:
            if route == QUANTISED:
                # Quantisation errs most in large queries, whose outputs the probes' norm leaves out.
                norm = tl.maximum(norm, typical_norm(quant_norms, head, C.draws, C))
                quant_error = quantisation_error(quant_errors, quant_norms, head, C)[0]
        probed = tl.load(errors + (head * C.probes + probes) * C.levels + tl.load(cuts + head)) / norm
        probed += quant_error  # The probes were not quantised.
        squared = _weighted_sum(probed, position_of(probes, params, C), importances, mean_importances, params, head, C)
        audited, positions = tl.load(drawn_errors + index) / norm, tl.load(drawn + index)
        # A query that skipped nothing has only the error of quantisation, which its own sample measured better.
        skipped_nothing = tl.load(importances + tokens.first_query(params, head) + positions) == 0
        audited = tl.where(skipped_nothing & (route == QUANTISED), quant_error, audited)
        squared += _weighted_sum(audited, positions, importances, mean_importances, params, head, C)
        passes = tl.sqrt(squared) <= params.tolerance
        tl.store(outcome + 2 * head + 1, tl.where(passes, tl.sqrt(squared), 0.0))
        if not passes:
            tl.store(outcome + 2 * head, 1.0)
            tl.store(routes + head, EXACT)
