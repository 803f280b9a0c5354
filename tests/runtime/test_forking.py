"""A process that forks while another thread is in a first call."""

import multiprocessing
import os
import threading

import pytest
import torch

import attnproc
from attnproc.runtime import autotune, selfcheck, warnings
from attnproc_kernels.runtime.locks import lock_for

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
    pytest.mark.usefixtures("fresh_dispatch"),
]


def first_call():
    torch.set_num_threads(1)  # OpenMP's own threads do not survive a fork either.
    q, k, v = torch.randn(3, 1, 8, 2, 16)
    expected = attnproc.attention(q, k, v, backend="chunked")
    torch.testing.assert_close(attnproc.attention(q, k, v, backend="fastest"), expected)


def exit_code_in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    code = child.exitcode
    child.kill()
    return code


@pytest.mark.parametrize(
    ("module", "step"), [(autotune, "_benchmark"), (selfcheck, "_judge")], ids=["autotune", "self-check"]
)
def test_the_child_makes_the_call_for_itself(module, step, monkeypatch, set_threads):
    inside, forked, parent, real = threading.Event(), threading.Event(), os.getpid(), getattr(module, step)

    def slow(*arguments):
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        return real(*arguments)

    monkeypatch.setattr(module, step, slow)
    (thread := threading.Thread(target=first_call)).start()
    try:
        assert inside.wait(60)
        assert exit_code_in_a_child(first_call) == 0
    finally:
        forked.set()
        thread.join()


def test_the_child_can_warn():
    def warn():
        with pytest.warns(warnings.FallbackWarning):
            warnings.warn_once("a cause", "a message")

    with lock_for(warnings.__name__):
        assert exit_code_in_a_child(warn) == 0
        assert lock_for(warnings.__name__).locked()
