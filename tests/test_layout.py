"""The shape of the source, as docs/architecture.md gives it. Imports inside functions count too."""

import ast
import re

import pytest

from tests.common import ROOT

SOURCES = {
    ".".join(path.relative_to(root).with_suffix("").parts): ast.parse(path.read_bytes())
    for root, package in [(ROOT, "attnproc"), (ROOT / "kernels", "attnproc_kernels")]
    for path in sorted((root / package).rglob("*.py"))
}
# A part may import itself, and the parts after it.
PARTS = [
    "attnproc.__main__",
    "attnproc.cli",
    "attnproc.__init__",
    "attnproc.dispatch",
    "attnproc.extensions",
    "attnproc.measuring",
    "attnproc.patching",
    "attnproc.report",
    "attnproc.processors",
    "attnproc.integrations",
    "attnproc.ops",
    "attnproc.runtime",
    "attnproc.settings",
    "attnproc_kernels",
]
OPERATIONS = ("attention", "prologue", "swiglu")
FAMILIES = ("hopper", "mma", "portable")
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}


def imports(module):
    """The modules of ours that a module imports: by a statement, or by a name given to `import_module`."""
    names = []
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names += [argument.value for argument in node.args if isinstance(argument, ast.Constant)]
    return {defining_module(name) for name in names if name.startswith("attnproc")}


def defining_module(name):
    return next((m for m in (name, f"{name}.__init__") if m in SOURCES), None) or defining_module(
        name.rpartition(".")[0]
    )


def is_in(module, package):
    return f"{module}.".startswith(f"{package}.")


def part_of(module):
    (index,) = (index for index, part in enumerate(PARTS) if is_in(module, part))
    return index


def test_imports_point_one_way():
    edges = [(module, imported) for module in SOURCES for imported in imports(module)]
    assert ("attnproc.processors.switching", "attnproc.processors.fused.__init__") in edges  # Inside a function.
    assert ("attnproc.ops.swiglu.backends", "attnproc_kernels.swiglu") in edges  # By name.
    assert [edge for edge in edges if part_of(edge[0]) > part_of(edge[1])] == []


@pytest.mark.parametrize("importer", [*OPERATIONS, "runtime"])
def test_no_operation_imports_another_and_no_runtime_imports_any(importer):
    def packages(name):
        return f"attnproc.{name if name == 'runtime' else f'ops.{name}'}", f"attnproc_kernels.{name}"

    own = [module for module in SOURCES if any(is_in(module, package) for package in packages(importer))]
    forbidden = [package for name in OPERATIONS if name != importer for package in packages(name)]
    assert own
    assert [(m, imported) for m in own for imported in imports(m) if any(is_in(imported, p) for p in forbidden)] == []


def in_attention(module, *parts):
    return any(is_in(module, f"attnproc_kernels.attention.{part}") for part in parts)


@pytest.mark.parametrize("importer", [*FAMILIES, "common", "tolerance", "problem"])
def test_no_family_of_kernels_is_imported_by_another_or_by_what_they_share(importer):
    own = [module for module in SOURCES if in_attention(module, importer)]
    forbidden = {*FAMILIES, *["tolerance"] * (importer in ("common", "problem"))} - {importer}
    assert own
    assert [(m, imported) for m in own for imported in imports(m) if in_attention(imported, *forbidden)] == []


def test_attention_has_no_part_that_the_rule_above_leaves_out():
    parts = {module.split(".")[2] for module in SOURCES if is_in(module, "attnproc_kernels.attention")}
    assert parts == {*FAMILIES, "common", "tolerance", "problem", "__init__"}


def test_the_portable_kernels_need_no_gluon():
    reached, new = set(), {module for module in SOURCES if in_attention(module, "portable")}
    while new:
        reached |= new
        new = {imported for module in new for imported in imports(module)} - reached
    statements = [(m, node) for m in reached for node in SOURCES[m].body if isinstance(node, ast.ImportFrom)]
    assert "attnproc_kernels.attention.common.mask" in reached
    assert [module for module, node in statements if node.module.startswith("triton.experimental")] == []


def test_every_operation_has_the_same_parts():
    folders = {module.split(".")[2] for module in SOURCES if is_in(module, "attnproc.ops")} - {"__init__"}
    assert folders == set(OPERATIONS)
    for name in OPERATIONS:
        for part in ("function", "reference", "backends", "operator", "probe"):
            assert f"attnproc.ops.{name}.{part}" in SOURCES


def foreign_private_names(tree):
    """The names with one leading underscore that a module reaches for, in anything but its own objects."""
    own_classes = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = {node.value} - own_classes
        else:
            continue
        yield from (name for name in names if re.fullmatch(r"_(?!attnproc_)[A-Za-z]\w*", name))


def test_other_libraries_private_names_are_in_one_file_each():
    found = {module: set(foreign_private_names(tree)) - NAMED_TUPLE_METHODS for module, tree in SOURCES.items()}
    assert {module: names for module, names in found.items() if names and not module.endswith("_private")} == {}
