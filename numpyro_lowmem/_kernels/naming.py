"""The names by which messages and warm starts know the leaves of a position."""

import jax


def latent_name(path: jax.tree_util.KeyPath) -> str:
    """Return a leaf's name. That of a model's latent is its site's."""
    return jax.tree_util.keystr(path, simple=True) or "the position"
