from xml.etree import ElementTree

import pytest

from attnproc.cli.bench.plan import Case
from attnproc.cli.bench.results import Results, provenance
from benchmarks import render, tables
from benchmarks.tables import TABLES

FLUX = Case("step", "flux", "bf16", "stock")


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Write a file of results, in place of all the committed ones."""
    monkeypatch.setattr(tables, "FOLDER", tmp_path)

    def save(name, records, hardware="A card", **versions):
        Results(hardware, versions, records).write(tmp_path / f"{name}.json")

    return save


def test_only_the_marked_text_is_replaced(save):
    save("h100", {}, torch="2.11")
    filled = render.fill("Before\n<!-- begin machine -->\nstale\n<!-- end -->\nAfter\n")
    assert filled == "Before\n<!-- begin machine -->\n\nA card; torch 2.11.\n\n<!-- end -->\nAfter\n"
    assert render.fill(filled) == filled


def test_a_failure_stays_in_sight_and_a_section_with_no_record_gets_no_row(save):
    wan, lora = FLUX._replace(section="lora", name="wan"), FLUX._replace(section="lora")
    save("h100", {wan: {"speedup": 1.25}, lora: {"failed": "out of memory"}, FLUX: {"failed": "out of memory"}})
    assert TABLES["other-steps"]().splitlines()[2:] == ["| LoRA training | flux failed, wan 1.25× |"]
    assert "| flux | failed |" in TABLES["step"]()


def test_a_mask_costs_the_inverse_of_its_speedup(save):
    save("h100", {Case("mask", "flux-joint", "bf16", "unmasked"): {"speedup": 1.25}})
    assert "flux-joint -20%" in TABLES["other-calls"]()


def test_only_a_measured_peer_has_a_row(save):
    sage = Case("forward", "flux-joint", "bf16", "sage")
    absent = {"refused": "no module", "absent": True}
    save("h100", {sage: {"speedup": 1.25}, sage._replace(name="wan-1.3b"): absent})
    assert TABLES["rivals"]().splitlines()[2:] == ["| SageAttention | – | 1.25× | – | refused |"]


def test_each_triton_has_a_column_in_the_order_of_release(save):
    case = Case("forward", "sd3-joint", "fp16", "sdpa")
    for triton, speedup in ("3.10.0", 1.2), ("3.9.0", 1.1):
        save(f"tritons/{triton}", {case: {"speedup": speedup}}, triton=triton)
    header, _, row = TABLES["tritons"]().splitlines()
    assert (header, row) == ("| Name | 3.9.0 | 3.10.0 |", "| sd3-joint, fp16 | 1.10× | 1.20× |")


def test_an_emulated_card_stays_out_of_the_real_cards_training_table(save):
    case = Case("backward", "sd3-joint", "bf16", "sdpa")
    sides = {"workload": "2 x 24", "theirs": {"kernel": "flash", "memory": 2**27}, "ours": {"memory": 2**28}}
    for folder, speedup in ("training", 1.3), ("training/sm86", 1.2), ("training/sm75", 1.1):
        save(f"{folder}/3.6.0", {case: sides | {"speedup": speedup}}, triton="3.6.0")
    assert TABLES["training"]().splitlines()[2:] == ["| sd3-joint | 1.30× | 2×24 | flash | 128/256 |"]
    assert TABLES["training-sm86"]().splitlines()[2:] == ["| sd3-joint | 1.20× | flash | 128/256 |"]
    assert TABLES["training-sm75"]().splitlines()[2:] == ["| sd3-joint | 1.10× | flash | 128/256 |"]


def test_a_slowed_card_has_shares_by_pass_and_triton_and_its_worst_error(save):
    def record(error, **shares):
        return {"shares": shares, "theirs": {"error": 2e-4}, "ours": {"error": error}}

    flux, sdxl = Case("forward", "flux-joint", "bf16", "sdpa"), Case("forward", "sdxl-self-4096", "fp16", "sdpa")
    trained = flux._replace(section="backward")
    older = {flux: record(1e-4, forward=1.2), trained: record(3e-4, forward=1.1, backward=0.95, both=0.99)}
    newer = {flux: record(1.5e-4, forward=1.25), trained: {"failed": "out of memory"}, sdxl: record(3e-4, forward=1.1)}
    save("geforce/3.9.0", older, triton="3.9.0")
    save("geforce/3.10.0", newer, triton="3.10.0")
    save("geforce/3.9.0-tolerance", {flux: record(1e-3, forward=1.8)}, triton="3.9.0", tolerance="0.05")
    header, _, *rows = TABLES["geforce"]().splitlines()
    assert header.startswith("| Name | Forward, 3.9.0 | Forward, 3.10.0 | Backward, 3.9.0 | Backward, 3.10.0 | Error")
    assert rows == [
        "| sdxl-self-4096, fp16 | – | 1.10 | – | – | 1.50× / – |",
        "| flux-joint | 1.20 | 1.25 | 0.95 | failed | 0.75× / 1.50× |",
        "| flux-joint, tolerance 0.05 | 1.80 | – | – | – | 5.00× / – |",
    ]


def test_language_models_have_a_column_for_each_card_and_triton_that_has_a_record(save):
    def record(speedup, error):
        return {"workload": "2 x 32/8", "speedup": speedup, "theirs": {"error": 2e-3}, "ours": {"error": error}}

    assert "|" not in TABLES["lm-forward"]()
    causal, decode = (Case("lm-forward", name, "bf16", "sdpa") for name in ("causal-4096", "decode-8192"))
    step = {"workload": "BERT", "speedup": 0.97, "theirs": {"memory": 2**27}, "ours": {"memory": 2**28}}
    native = {decode: record(1.1, 2e-3), Case("lm-step", "bert-train", "bf16", "stock"): step}
    emulated = {causal: {"workload": "1 x 2", "failed": "out of memory"}, decode: record(0.9, 3e-3)}
    save("transformers/3.9.0", native, "H200 (sm90)", triton="3.9.0")
    save("transformers/sm86/3.6.0", emulated, "H200 (sm90) as a stand-in for sm86", triton="3.6.0")
    header, _, *rows, _, source = TABLES["lm-forward"]().splitlines()
    assert header == "| Name | Shape | 3.9.0 | As sm86, 3.6.0 | Error over stock's |"
    assert rows == ["| causal-4096 | 1×2 | – | failed | – |", "| decode-8192 | 2×32/8 | 1.10× | 0.90× | 1.50× |"]
    assert source == "Measured on an H200."
    assert TABLES["lm-step"]().splitlines()[2] == "| bert-train | BERT | 0.97× | 128/256 |"


def test_records_that_are_older_than_the_kernels_are_named(save):
    old, new = {"kernels_digest": "0"}, provenance()
    save("c", {FLUX: new})
    save("d", {FLUX: old}, "CPU (x86_64)")
    assert tables.stale() == "No record is older than the kernels.\n"
    save("a", {FLUX: old, FLUX._replace(name="wan"): new})
    save("b", {FLUX: {}})
    assert tables.stale().endswith(": `a.json` (step flux); `b.json` (all).\n")


def test_bars_start_at_zero_and_leave_other_resolutions_out():
    bars = {"flux": ("Flux.1, 1024", 1.25), "flux-768": ("Flux.1, 768", 2), "flux-full": ("Flux.1 in full", 0.625)}
    records = {FLUX._replace(name=name): {"workload": title, "speedup": x} for name, (title, x) in bars.items()}
    drawn = ElementTree.fromstring(render.chart(Results("A & B", {}, records))).findall("{*}rect[@x]")
    long, short = (float(bar.get("width")) for bar in drawn)
    assert long == pytest.approx(2 * short, abs=0.2)


def test_every_table_has_one_place_on_a_page():
    pages = "".join(page.read_text(encoding="utf-8") for page in render.PAGES)
    wanted = [name for name in TABLES if name != "geforce" or any(tables.FOLDER.glob("geforce/*.json"))]
    assert sorted(match[2] for match in render.MARKED.finditer(pages)) == sorted(wanted)


def test_the_published_figures_are_the_measured_ones():
    for path, text in render.render().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run python -m benchmarks.render"
