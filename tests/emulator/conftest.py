from e2e.conftest import tiny_model  # noqa: F401
