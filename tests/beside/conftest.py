from tests.common import exact_convolutions  # noqa: F401
