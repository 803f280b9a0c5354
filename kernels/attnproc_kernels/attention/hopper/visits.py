"""Which keys a tile of queries visits in the forward pass, in which order, and what the mask does to their scores."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnproc_kernels.attention.common import block_sparse as walk
from attnproc_kernels.attention.hopper.pipeline import uniform
from attnproc_kernels.attention.hopper.tile import ROWS, accumulator, as_result
from attnproc_kernels.attention.mask_survey import TILE, WORDS

_TILE_BITS = gl.constexpr(TILE.value.bit_length() - 1)


class Visit(NamedTuple):
    keys: Any  # where they end
    turns: Any
    walk: Any  # empty where every key is visited
    plane: Any
    band: Any
    first_query: Any


@gluon.jit
def plan(s, batch, head, first_query, C: gl.constexpr):
    layout = s.layout
    plane = batch * layout.planes.batch + head * layout.planes.head
    band = plane * gl.cdiv(layout.queries, TILE) + first_query // TILE if C.mask_by_query else plane
    if s.lists is None:
        return Visit(layout.keys, gl.cdiv(layout.keys, C.columns), (), plane, band, first_query)
    else:
        listed = walk.read(s.lists, band if C.masked else gl.program_id(0), C.columns)
        return Visit(listed.keys, uniform(listed.turns), listed, plane, band, first_query)


@gluon.jit
def first_key(visit, turn, C: gl.constexpr):
    if len(visit.walk) > 0:
        return walk.first_key(visit.walk, turn, C.columns)
    elif C.masked:
        return turn * C.columns  # Padding comes last, and the first turn must find a reference for the softmax.
    else:
        return (visit.turns - 1 - turn) * C.columns  # So only the turn before the loop can be ragged.


@gluon.jit
def level_at(s, visit, key):
    return gl.load(s.levels + visit.band.to(gl.int64) * gl.cdiv(s.layout.keys, TILE) + (key >> _TILE_BITS))


@gluon.jit
def _rows(s, visit, LAYOUT: gl.constexpr, C: gl.constexpr):
    """Each query's row of the mask, counted through all planes."""
    rows = gl.zeros([ROWS], gl.int32, gl.SliceLayout(1, LAYOUT))
    if C.mask_by_query or C.mask_by_query_alone:
        rows = gl.minimum(visit.first_query + gl.arange(0, ROWS, rows.type.layout), s.layout.queries - 1)
    return visit.plane.to(gl.int64) * s.layout.planes.rows + rows


@gluon.jit
def _lines(s, visit, key, LAYOUT: gl.constexpr, C: gl.constexpr):
    """Where each query's entries for this tile lie, counted in tiles."""
    return (_rows(s, visit, LAYOUT, C) * gl.cdiv(s.layout.keys, TILE) + (key >> _TILE_BITS))[:, None]


@gluon.jit
def _is_kept(s, visit, key, C: gl.constexpr):
    column = gl.arange(0, C.columns, gl.SliceLayout(0, accumulator(C.columns)))[None, :]
    words = s.entries + _lines(s, visit, key, accumulator(C.columns), C) * WORDS + (key >> 5 & WORDS - 1)
    word = gl.zeros_like(column) + gl.load(words)
    for i in gl.static_range(1, C.columns // 32):
        word = gl.where(column >> 5 == i, gl.load(words + i), word)
    # In two shifts, since the first is the same for all of a thread's columns, and the second is a constant.
    return word >> (column & 6) & 1 << (column & 25) != 0


@gluon.jit
def _biases(s, visit, key, C: gl.constexpr):
    IN_EIGHTS: gl.constexpr = gl.DotOperandLayout(0, accumulator(C.columns), 8)
    column = gl.arange(0, C.columns, gl.SliceLayout(0, IN_EIGHTS))[None, :]
    within = key // C.columns % (TILE // C.columns) * C.columns
    x = gl.load(s.entries + _lines(s, visit, key, IN_EIGHTS, C) * TILE + within + column)
    # Back into the keys' order, which moves nothing: the survey has stored them in the threads'.
    x = x.reshape([ROWS, C.columns // 32, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([ROWS, C.columns])
    return as_result(x).to(gl.float32)


@gluon.jit
def masked(scores, s, visit, key, level, C: gl.constexpr):
    """The scores that the softmax sees, as `problem` defines them."""
    if not C.biased:
        if level != 0:
            scores = gl.where(_is_kept(s, visit, key, C), scores, float("-inf"))
    elif level == level:
        # Spelled apart, or the compiler would merge the two branches, and copy the level to a register for each score.
        operands = [scores, s.layout.scale, level]
        scores = gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, True, 1)
    else:
        scores = gl.fma(scores, s.layout.scale, _biases(s, visit, key, C))
    return scores


@gluon.jit
def masked_by_query(scores, s, visit, C: gl.constexpr):
    """`masked`, where one entry serves all of a query's keys. A bias is still added, since it can round them away."""
    entries = gl.load(s.entries + _rows(s, visit, accumulator(C.columns), C))[:, None]
    if C.biased:
        return gl.fma(scores, s.layout.scale, entries.to(gl.float32))
    else:
        return gl.where(entries, scores, float("-inf"))


@gluon.jit
def without_padding(scores, visit, C: gl.constexpr):
    """Of the turn in which the keys end."""
    column = gl.arange(0, C.columns, gl.SliceLayout(0, scores.type.layout))
    # But for `column & 6`, a thread's columns are constants. Behind `uniform` the comparisons stay here. Otherwise
    # the compiler makes them once for all tiles, and holds the answers in registers that the loops need.
    last = uniform((visit.keys - 1) % C.columns) - (column & 6)
    return gl.where((column & ~6 <= last)[None, :], scores, float("-inf"))
