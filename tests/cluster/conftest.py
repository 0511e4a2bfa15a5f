from e2e.conftest import tiny_model, tiny_server  # noqa: F401
