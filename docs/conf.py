"""Sphinx's settings. `nox -s docs` builds the manual."""

import apogee

project = "Apogee"
release = apogee.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

default_role = "literal"  # docstrings quote code as Markdown does
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
myst_heading_anchors = 3
html_show_copyright = False
html_theme_options = {"page_width": "1200px"}
