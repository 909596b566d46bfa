"""Cut a JAX program into loops over chunks of rows. This package knows nothing of NumPyro.

`transform.cut` is the entry point. It works in four steps:

1. `graph` flattens the jaxpr into nodes and values.
2. `rules`, and `control_flow` for loops and branches, say along which dimensions each node can be
   cut. Support for another primitive goes into `rules`.
3. `schedule` groups the nodes into passes over the rows.
4. `transform.Interpreter` runs the schedule, with one `chunk_loop` for each pass. That reads its
   rows through `streaming`, and skips duplicates through `repeated_rows`.

`primitive` delays the cut until compilation, so that JAX can differentiate the call first.
"""
