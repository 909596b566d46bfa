"""These tests run on a GPU where there is one, and else on its stand-in."""

import jax
import pytest

from numpyro_lowmem._store import host as reading
from tools.stand_in import standing_in


@pytest.fixture
def host():
    return jax.local_devices(backend="cpu")[0]


@pytest.fixture
def accelerator():
    """It is JAX's default device."""
    with standing_in() as device:
        yield device


@pytest.fixture
def beside():
    """An accelerator, with the CPU as JAX's default device."""
    with standing_in(default=False) as device:
        yield device


@pytest.fixture
def small_is_large(monkeypatch):
    """A site of more than 500 bytes counts as one of more than 32 MiB does."""
    monkeypatch.setattr(reading, "LOADED_SITE_BYTES", 500)
