from cluster.live import fresh, root, shared  # noqa: F401
from e2e.conftest import tiny_model, tiny_server  # noqa: F401
