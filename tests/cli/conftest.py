import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """A benchmark collects garbage often, and would search all of torch and diffusers for it each time."""
    gc.freeze()
    yield
    gc.unfreeze()
