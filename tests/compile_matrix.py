"""Compile, with no GPU, the tiles that each card gets, and check that they fit its shared memory and registers.

python -m tests.compile_matrix [TARGET ...]
python -m tests.compile_matrix hopper  # only the Hopper kernels, whose speed depends most on the release of Triton
"""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from attnproc_kernels import swiglu
from attnproc_kernels.attention.common.binder import Binder
from attnproc_kernels.attention.hopper import passes as hopper
from attnproc_kernels.attention.hopper.tuning import backward_refusals
from attnproc_kernels.attention.mma import passes as mma
from attnproc_kernels.attention.mma import pieces
from attnproc_kernels.attention.mma.tuning import TABLES, purpose, table
from attnproc_kernels.attention.portable import passes as portable
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.attention.tolerance.family import FamilyRoutes
from attnproc_kernels.attention.tolerance.kernels import TolerantKernels
from attnproc_kernels.prologue.launchers import representative_variants
from attnproc_kernels.runtime import DoesNotFit, cuda_driver, peak
from attnproc_kernels.runtime.launch import MOST_LOCAL_MEMORY, Card, Descriptor, Integers, number_types
from benchmarks.search_tiles import candidates, entries, spilled_bytes

KB = 1024
MOST_MASKED_SPILLS = 32  # loads and stores, in a loop of about a thousand instructions
MOST_FLOAT16_SPILLS = 16  # in one of about seven hundred
CARDS = {
    "sm75": Card(GPUTarget("cuda", 75, 32), 64 * KB, 40),
    "sm80": Card(GPUTarget("cuda", 80, 32), 163 * KB, 108),
    "sm86": Card(GPUTarget("cuda", 86, 32), 99 * KB, 82),
    "sm89": Card(GPUTarget("cuda", 89, 32), 99 * KB, 128),
    "sm90": Card(GPUTarget("cuda", 90, 32), 227 * KB, 132),
    "sm100": Card(GPUTarget("cuda", 100, 32), 227 * KB, 148),
    "sm120": Card(GPUTarget("cuda", 120, 32), 99 * KB, 170),
    "gfx90a": Card(GPUTarget("hip", "gfx90a", 64), 64 * KB, 104),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), 64 * KB, 304),
    "gfx1100": Card(GPUTarget("hip", "gfx1100", 32), 64 * KB, 96),
}
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
# A float32 mask with a row for each query is what takes the most shared memory.
BIASED = {"mask_dtype": FP32, "mask_by_query": True, "prescaled": True, "causal": True}

# One problem for each entry of the tile tables, and again with the mask that may force smaller tiles.
PORTABLE = [
    *(Problem(BF16, dim, dim, training=True) for dim in (64, 128, 192, 256, 512)),
    *(Problem(FP16, dim, dim, training=True, dropout=dim < 100, **BIASED) for dim in (40, 80, 160, 384)),
    Problem(BF16, 128, 128, BF16, mask_by_query=True, prescaled=True, training=True, mask_vector=8, mask_grad=True),
    Problem(FP16, 64, 64, torch.bool, mask_by_query=True, training=True, mask_vector=16),
    *(Problem(FP16, dim, dim, torch.bool, few_keys=True, training=True) for dim in (8, 80, 160)),
    *(Problem(FP32, dim, dim, training=True) for dim in (64, 128, 256, 512)),
]
DECODING = Problem(FP16, 128, 128, torch.bool, few_queries=True)
HOPPER = [
    Problem(BF16, 64, 64, training=True),
    Problem(BF16, 128, 128, training=True),
    Problem(BF16, 128, 128, torch.bool, training=True),
    Problem(FP16, 64, 64),
    Problem(FP16, 72, 48, training=True),
    Problem(FP16, 64, 64, torch.bool, mask_by_query=True),
    Problem(BF16, 128, 128, FP32, mask_by_query=True, prescaled=True),
    Problem(BF16, 64, 64, BF16, mask_by_query=True, prescaled=True, mask_by_query_alone=True),
    Problem(FP16, 256, 256, torch.bool),
    Problem(BF16, 128, 128, causal=True, training=True),
    Problem(BF16, 64, 64, training=True, dropout=True),
]
# Masks that vary by query. On Triton 3.7 the second one's forward kernel spills a register, and would fail the check.
HOPPER_BACKWARD = [
    Problem(FP16, 64, 64, torch.bool, mask_by_query=True, training=True),
    Problem(BF16, 128, 128, BF16, mask_by_query=True, prescaled=True, training=True),
    Problem(BF16, 64, 64, BF16, mask_by_query=True, prescaled=True, mask_by_query_alone=True, training=True),
]
# Three consumers have the fewest registers to spare.
HOPPER_M192 = [
    Problem(BF16, 64, 64),
    Problem(BF16, 64, 64, base_two=True),
    Problem(BF16, 64, 64, base_two=True, training=True),
    Problem(FP16, 64, 64, training=True),
    Problem(BF16, 72, 72),
    Problem(BF16, 128, 128, base_two=True),
    Problem(FP16, 128, 128, training=True),
    Problem(FP16, 40, 40),
]

# What the benchmark's SD 1.5, SDXL, SD3, Flux and Wan shapes compile. On a tuned card these must not spill.
MMA_UNSPILLED = [
    Problem(dtype, dim, dim, few_keys=few_keys, training=training)
    for dtype, dim, few_keys in [
        (FP16, 40, False),
        (FP16, 64, False),
        (FP16, 64, True),
        (BF16, 64, False),
        (BF16, 128, False),
    ]
    for training in (False, True)
]
# The other entries of the tables, and key masks.
MMA = [
    *(Problem(FP16, dim, dim, torch.bool, training=True) for dim in (80, 112, 160)),
    *(Problem(FP16, dim, dim, torch.bool, few_keys=True, training=True) for dim in (40, 80, 128, 160)),
    *(Problem(BF16, dim, dim, torch.bool) for dim in (40, 80, 160, 256)),
    *(Problem(FP16, 64, 64, causal=True, training=True, dropout=dropout) for dropout in (False, True)),
]
# Only the backward kernel takes these.
MMA_BACKWARD = [Problem(BF16, 128, 128, BF16, mask_by_query=True, prescaled=True, training=True, mask_vector=8)]
# With float16 accumulation: SDXL, SD3 and Flux, whose first loops must not spill much, and then the other entries.
GEFORCE = [
    Problem(FP16, 64, 64),
    Problem(FP16, 64, 64, training=True),
    Problem(BF16, 64, 64, training=True),
    Problem(BF16, 128, 128, training=True),
]
GEFORCE_OTHERS = [
    *(Problem(FP16, dim, dim, torch.bool, training=training) for dim in (40, 80, 128) for training in (False, True)),
    *(Problem(BF16, dim, dim, torch.bool, causal=dim == 80, training=True) for dim in (40, 80)),
]
# The tiles of the plan's kernels go by the head dim.
TOLERANT = [Problem(BF16, 128, 128), Problem(FP16, 64, 64, torch.bool)]


def skipping_kernels(problem, card):
    routes = hopper.routes(problem, card, "m128") if card.target.arch == 90 else mma.routes(problem, card, True)
    return TolerantKernels(problem, card, FamilyRoutes(routes), skips=True)


def quantising_kernels(problem, card):
    return TolerantKernels(problem, card, FamilyRoutes(mma.routes(problem, card, False)), skips=False)


def hopper_m128(problem, card, tiling="m128"):
    has_backward = problem.training and not any(backward_refusals(problem, (1, 4096, 8, problem.dim)))
    return Binder(
        problem, hopper.forward(problem, card, tiling), hopper.backward(problem, card) if has_backward else None
    )


def hopper_m192(problem, card):
    return hopper_m128(problem, card, "m192")


def hopper_short_kv(problem, card):
    return hopper_m128(problem, card, "short_kv")


def hopper_backward(problem, card):
    backward = hopper.backward(problem, card)
    return Binder(problem, backward, backward)


def mma_kernels(problem, card):
    return Binder(problem, mma.forward(problem, card), mma.backward(problem, card) if problem.training else None)


def geforce_kernels(problem, card):
    backward = mma.backward(problem, card, "float16") if problem.training else None
    return Binder(problem, mma.forward(problem, card, "float16"), backward)


def geforce_routes(problem, card):
    passes = mma.routes(problem, card, True, "float16")
    return SimpleNamespace(
        variants={(route, name): x for route in passes for name, x in passes[route].variants.items()}
    )


def mma_backward(problem, card):
    backward = mma.backward(problem, card)
    return Binder(problem, backward, backward)


def portable_kernels(problem, card, small=False):
    return Binder(problem, portable.forward(problem, card, small), portable.backward(problem, card, small))


def decoding_kernels(problem, card):
    return Binder(problem, portable.forward(problem, card, True, 4))


def small_portable_kernels(problem, card):
    return portable_kernels(problem, card, small=True)


ON_HOPPER = {
    hopper_m128: HOPPER,
    hopper_m192: HOPPER_M192,
    hopper_backward: HOPPER_BACKWARD,
    hopper_short_kv: [
        Problem(FP16, 40, 40, few_keys=True),
        Problem(BF16, 128, 128, BF16, prescaled=True, training=True),
    ],
}


def may_fall_back(problem):
    """The only problems that may be too large for a card. docs/hardware.md says so."""
    return problem.dtype == FP32 and problem.dim > 256


def check_variant(variant, card):
    compiled = variant.compile(card.target)
    assert compiled.metadata.shared <= card.shared_memory, f"{compiled.name} needs {compiled.metadata.shared} bytes"
    if card.target.backend == "cuda":
        sizes = []
        for tensor in filter(None, variant.tensors):
            if isinstance(tensor, Integers):
                sizes += [int(kind[-2:]) // 8 for kind in number_types(tensor.kind)]
                continue
            rank = len(tensor.block) if isinstance(tensor, Descriptor) else 0
            sizes += [128, *[4] * rank, *[8] * rank] if rank else [8]
        sizes += [int(kind[-2:]) // 8 for kind in number_types(variant.params)]
        assert cuda_driver.parameter_sizes(compiled) == [*sizes, 8, 8], f"{compiled.name}: unknown calling convention"
        assert not compiled.metadata.global_scratch_size
        assert variant.tensor_memory(card) <= 512, "too much tensor memory"
    if compiled.name in ("mma_forward", "hopper_forward"):
        assert ("vote.sync" in compiled.asm["ptx"]) == warps_may_part(variant), "a vote is missing, or unexpected"
        if warps_may_part(variant):
            assert_no_barrier_where_warps_part(compiled)
    if compiled.name.startswith("mma_"):
        assert "mma.sync" in compiled.asm["ptx"], f"{compiled.name} does not use the tensor cores"
        assert (".f16.f16.f16.f16" in compiled.asm["ptx"]) == variant.config.float16_accumulation
    if compiled.name == "hopper_forward":
        assert not any(spills := spills_by_loop(compiled)), f"its loops spill: {spills} instructions"
        assert spilled_bytes(compiled) <= MOST_LOCAL_MEMORY, "a card would give this tiling up for the next"
    if compiled.name == "hopper_backward":
        # ptxas 13 keeps two copies of dS, which leaves a mask's addresses no room.
        config = variant.config
        allowed = MOST_MASKED_SPILLS if config.mask.dtype or config.mask.banded or config.dropout else 0
        assert max(spills := spills_by_loop(compiled)) <= allowed, f"its loops spill: {spills} instructions"
    if compiled.name.startswith("hopper_"):
        assert "serialized" not in ptxas_notes(compiled), f"ptxas serialises the wgmma of {compiled.name}"


def warps_may_part(variant):
    """Whether it has the fixed-max softmax in float16, where each warp decides for itself to raise its references."""
    config, is_mma = variant.config, variant.kernel.__name__ == "mma_forward"
    never_votes = config.always_online or (is_mma and config.float16_accumulation)
    return variant.tensors[2].dtype == FP16 and not never_votes


def assert_no_barrier_where_warps_part(compiled):
    """Only the warps that voted so take the branch, so a barrier in it would put a block out of step."""
    blocks = re.split(r"^\$L__BB\w+:|\bbra\b", compiled.asm["ptx"], flags=re.MULTILINE)
    # Both find new references. mma's makes its scores again, and Hopper's reads the exponents of its sums.
    sign = r"mma\.sync" if compiled.name == "mma_forward" else r"shr\.s32.*, 23;"
    branches = [block for block in blocks if "shfl.sync.bfly" in block and re.search(sign, block)]
    assert branches, "the branch that finds new references was not found"
    for branch in branches:
        assert not re.search(r"\bbar(rier)?\.(cta\.)?sync", branch), "a barrier lies in a branch where warps differ"


def spills_by_loop(compiled):
    """The loads and stores of local memory in each innermost loop that has a product."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "kernel.cubin"]
        sass = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    sass = sass[: sass.rindex("EXIT")]  # After it lie the retries of barriers, which jump back too.
    labels = {label[1]: label.start() for label in re.finditer(r"^(\.L_x_\d+):", sass, re.MULTILINE)}
    jumps = [(labels.get(jump[1], len(sass)), jump.start()) for jump in re.finditer(r"BRA.*`\((\.L_x_\d+)\)", sass)]
    loops = [(start, end) for start, end in jumps if re.search("HG?MMA", sass[start:end])]
    innermost = [(start, end) for start, end in loops if sum(start <= a and b <= end for a, b in loops) == 1]
    assert innermost, "no loop was found"
    return [len(re.findall(r"\b(?:LDL|STL)\b", sass[start:end])) for start, end in innermost]


def ptxas_notes(compiled):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(compiled.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def beside_attention(name):
    if name == "sm75":
        return [*representative_variants(FP16), swiglu.variant(FP16)]
    return [*representative_variants(BF16), swiglu.variant(BF16), *[peak.VARIANT] * (name == "sm86")]


def portable_problems(name):
    if name == "sm75":
        return []
    # These have the products of sm86 or gfx942, and no less shared memory.
    return PORTABLE[:1] if name in ("sm80", "sm89", "sm120", "gfx90a") else PORTABLE


def mma_problems(name):
    if CARDS[name].target.arch not in TABLES:
        return []
    # These two have sm86's table and no less shared memory, so its run covers the other entries. sm89 has its code too.
    problems = {"sm80": MMA_UNSPILLED + MMA[:1], "sm89": MMA[:1]}.get(name, MMA_UNSPILLED + MMA)
    return [problem for problem in problems if name != "sm75" or problem.dtype == FP16]


def geforce_problems(name):
    return {"sm86": GEFORCE + GEFORCE_OTHERS, "sm89": GEFORCE[-1:], "sm120": GEFORCE}.get(name, [])


def check(job):
    """(whether it passed, a line to print)"""
    name, kernels, problem = job
    label = f"{name:8} {'prologue and SwiGLU' if kernels is None else f'{kernels.__name__}: {problem}':78}"
    try:
        variants = list(beside_attention(name) if kernels is None else kernels(problem, CARDS[name]).variants.values())
        for variant in variants:
            check_variant(variant, CARDS[name])
            if kernels is mma_kernels and problem in MMA_UNSPILLED and name != "sm120":
                compiled = variant.compile(CARDS[name].target)
                # The backward kernel may put a counter aside around its main loop, once for each head.
                spills = sum(spills_by_loop(compiled)) if compiled.name == "mma_backward" else spilled_bytes(compiled)
                assert not spills, f"{compiled.name} spills"
            if kernels is geforce_kernels and problem in GEFORCE and name == "sm86" and variant.kernel.is_gluon():
                spills = spills_by_loop(variant.compile(CARDS[name].target))[0]
                assert spills <= MOST_FLOAT16_SPILLS, f"{variant.kernel.__name__} spills: {spills} instructions"
    except DoesNotFit as error:
        return may_fall_back(problem), f"{label} falls back: {error}"
    except Exception:
        return False, f"{label} FAILED\n{traceback.format_exc()}"
    return True, f"{label} {max(variant.shared_memory(CARDS[name]) for variant in variants):7,} bytes"


def assert_the_search_fills_the_table(card, accumulation):
    """What `search_tiles` prints replaces a whole table."""
    searched = [entry for entry in entries(card.target.arch, accumulation) if any(candidates(entry, card))]
    found = {(purpose(*entry), sum(pieces.widths(entry.problem.dim))) for entry in searched}
    wanted = {(each, width) for each, by_width in table(card.target.arch, accumulation).items() for width in by_width}
    assert found == wanted, f"the search and the table differ in {found ^ wanted}"


def list_jobs(names):
    jobs = [("sm90", kernels, each) for kernels, problems in ON_HOPPER.items() for each in problems]
    if names == ["hopper"]:
        return jobs
    small = [("sm90", small_portable_kernels, Problem(BF16, dim, dim, training=True)) for dim in (128, 512)]
    jobs = jobs + small if "sm90" in names else []
    jobs += [(name, mma_kernels, problem) for name in names for problem in mma_problems(name)]
    jobs += [(name, geforce_kernels, problem) for name in names for problem in geforce_problems(name)]
    jobs += [(name, geforce_routes, TOLERANT[0]) for name in names if name in ("sm86", "sm120")]
    jobs += [(name, mma_backward, each) for name in names if name in ("sm86", "sm120") for each in MMA_BACKWARD]
    jobs += [(name, portable_kernels, problem) for name in names for problem in portable_problems(name)]
    jobs += [(name, decoding_kernels, DECODING) for name in names]
    jobs += [(name, skipping_kernels, each) for name in names if name in ("sm86", "sm90", "sm120") for each in TOLERANT]
    jobs += [(name, quantising_kernels, each) for name in names if name in ("sm80", "sm86") for each in TOLERANT]
    return jobs + [(name, None, None) for name in names]


def main(names):
    for name, accumulation in ("sm75", "float32"), ("sm86", "float32"), ("sm86", "float16"):
        assert_the_search_fills_the_table(CARDS[name], accumulation)
    jobs = list_jobs(names)
    print(f"Triton {triton.__version__}")
    failed = 0
    with multiprocessing.Pool(os.cpu_count()) as pool:
        for passed, line in pool.imap(check, jobs):
            failed += not passed
            print(line, flush=True)
    print(f"{len(jobs) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(CARDS)))
