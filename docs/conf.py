"""The settings with which `make docs` renders this folder as a site."""

import lrsched

project = "lrsched"
release = lrsched.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The pages link to each other as plain Markdown does, so they also work in a repository's viewer.
myst_heading_anchors = 4
# In a docstring, as in a page, text between backticks is code.
default_role = "code"

# A docstring says in words what each argument may be, and the annotations name internal aliases.
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "lrsched"
html_static_path = ["static"]
html_css_files = ["wide.css"]
html_show_copyright = False
