"""A fit's params in a commit, so that they can be read without the model."""

from collections.abc import Sequence
from typing import Any

import jax

from .._runtime.devices import as_host_array
from .._runtime.types import Json, PyTree
from .disk import DiskTable
from .errors import damaged
from .schema import skeleton_from_json, skeleton_to_json


def describe_params(params: PyTree, state: Sequence[Any]) -> tuple[Json, dict[str, Any]]:
    """The commit's note, and the arrays to add. A param that is in the state is only named."""
    known = {id(leaf): f"state/{number}" for number, leaf in enumerate(state)}
    leaves, structure = jax.tree.flatten(params)
    names = [known.get(id(leaf), f"params/{number}") for number, leaf in enumerate(leaves)]
    tree = skeleton_to_json(jax.tree.unflatten(structure, range(len(leaves))))
    added = {name: leaf for name, leaf in zip(names, leaves, strict=True) if id(leaf) not in known}
    return {"tree": tree, "arrays": names}, added


def read_params(table: DiskTable) -> PyTree:
    commit = table.last_commit(0)
    if not commit.count:
        raise ValueError(f"The fit at {table.location} has committed no step yet.")
    if "params" not in commit.notes:
        raise ValueError(
            f"The fit at {table.location} was stored by release 0.1.0, which kept only its "
            'optimiser\'s state. To get the params, call `fit` as before with if_exists="resume".'
        )
    try:
        note = commit.notes["params"]
        arrays = [as_host_array(commit.arrays[name].copy()) for name in note["arrays"]]
        return jax.tree.map(arrays.__getitem__, skeleton_from_json(note["tree"]))
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(table.location, f"The params in {table.location} cannot be read.") from error
