"""Settings for Sphinx. `make docs` builds the site, and fails on any warning."""

import numpyro_lowmem

project = "numpyro-lowmem"
release = numpyro_lowmem.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False

myst_heading_anchors = 3
default_role = "py:obj"  # `Run` in a docstring is a link
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False  # NumPyro's words stay in NumPyro's docs
autodoc_typehints = "none"  # most are private aliases, and the text says what they take
maximum_signature_line_length = 100
