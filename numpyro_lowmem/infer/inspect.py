"""`numpyro.infer.inspect`, with the drop-ins in place."""

from typing import TYPE_CHECKING

from .._registry.table import mirror

if TYPE_CHECKING:
    from numpyro.infer.inspect import (
        generate_graph_specification as generate_graph_specification,
        get_dependencies as get_dependencies,
        get_model_relations as get_model_relations,
        is_sample_site as is_sample_site,
        render_graph as render_graph,
        render_model as render_model,
    )

else:
    __getattr__, __dir__ = mirror(__name__)
