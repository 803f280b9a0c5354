"""Extending a library never breaks its import."""

import importlib
import sys
import warnings

import pytest

from attnproc.runtime import after_import
from tests.common import run_python


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a module that has not been imported yet."""
    (tmp_path / "a_library.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(after_import, "failures", {})
    yield "a_library"
    sys.modules.pop("a_library", None)


@pytest.mark.parametrize("imported_first", [False, True])
def test_an_error_becomes_a_warning(library, imported_first):
    if imported_first:
        importlib.import_module(library)
    with pytest.warns(UserWarning, match="could not extend a_library .AttributeError: .*'question'"):
        after_import.after_import(library, lambda module: module.question)
        assert importlib.import_module(library).answer == 42


def test_the_import_survives_where_warnings_are_errors(library):
    after_import.after_import(library, lambda module: module.question)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert importlib.import_module(library).answer == 42
    assert "'question'" in after_import.failures[library]


def test_an_error_of_the_librarys_own_is_left_to_it(library, tmp_path):
    (tmp_path / f"{library}.py").write_text("1 / 0")
    after_import.after_import(library, print)
    with pytest.raises(ZeroDivisionError):
        importlib.import_module(library)
    assert not after_import.failures


def test_patch_names_what_the_libraries_lacked():
    """Each name is gone while attnproc extends its module, and back before the library needs it itself."""
    code = """
import warnings
import diffusers.models.attention, pytest, torch, transformers

with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
    patch.delattr(diffusers.models.attention.AttentionModuleMixin, "set_processor")
    patch.delattr(transformers.PreTrainedModel, "get_correct_attn_implementation")
    import attnproc
print(*(w.message for w in caught if "attnproc" in str(w.message)))

from tests.common import assert_matches
from tests.pipelines import generate, pipeline

pipe, arguments = pipeline("flux")
expected = generate(pipe, arguments)
with warnings.catch_warnings(record=True) as caught:
    report = attnproc.patch(pipe)
print(*(w.message for w in caught))
print(report.components["text_encoder"].stock)
assert report.components["transformer"].fused == 2
assert_matches(generate(pipe, arguments), expected)
attnproc.unpatch(pipe)
assert torch.equal(generate(pipe, arguments), expected)
"""
    on_import, on_patch, left_stock = run_python(code).splitlines()[-3:]
    for warned in (on_import, on_patch):
        assert "set_processor" in warned and "get_correct_attn_implementation" in warned
    assert "get_correct_attn_implementation" in left_stock
