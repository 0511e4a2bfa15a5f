import pytest

from harness import tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Four ranks replicate its two key heads, and no group divides its vocabulary."""
    return tiny.save_model(tmp_path_factory.mktemp("tiny"), attention_bias=True, mlp_bias=True)
