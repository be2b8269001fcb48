"""The manual as a site, which `make docs` builds.

Its source folder is the repository's root, so that a link means the same here as in the plain Markdown.
"""

import re
import textwrap

import nodewise

project = "nodewise"
release = nodewise.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]

root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "build", "runs"]

myst_heading_anchors = 4
smartquotes = False  # it would turn the two hyphens of an option into a dash
default_role = "code"
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autodoc_preserve_defaults = True

html_theme = "furo"
html_title = f"nodewise {release}"
html_show_copyright = False
html_copy_source = False


def show_help_as_written(app, context, lines):
    """sphinx-click reads a help text as markup: it sets examples as lines of prose, and drops backslashes."""
    lines[:] = [line if line.startswith("| ") else line.replace("\\", "\\\\") for line in lines]

    def as_code(match):
        body = textwrap.dedent(re.sub(r"(?m)^\| ", "", match[2]))
        return f"{match[1]}\n\n.. code-block:: text\n\n{textwrap.indent(body, '   ')}"

    text = re.sub(r"(?m)^\| (.*:)\n((?:\| .*\n)+)", as_code, "\n".join(lines) + "\n")
    lines[:] = text.split("\n")


def setup(app):
    app.connect("sphinx-click-process-description", show_help_as_written)
