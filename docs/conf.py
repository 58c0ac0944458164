"""Sphinx's settings. `make docs` runs build.py, which puts the pages together."""

from shepherd import __version__

project = "Shepherd"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
include_patterns = ["*.md", "docs/*.md", "reference/*.rst"]
default_role = "code"
myst_heading_anchors = 3

autodoc_mock_imports = ["datasets", "harbor", "minisweagent", "peft", "ray", "torch", "transformers", "trl"]
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Shepherd {release}"
html_copy_source = html_show_copyright = False
html_show_search_summary = False  # It would fail where the site is read from the disk.
