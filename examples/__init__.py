"""Training scripts. They are not part of the library's public API."""
