import jax
import pytest


@pytest.fixture
def x64():
    """For the whole process: streamed rows are read on other threads."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
