"""Sphinx settings. The build needs the installed package and no network."""

import os
import subprocess
import sys
from importlib.metadata import version as _installed_version
from pathlib import Path

from sphinx.util import logging
from sphinx.util.nodes import make_refnode

import boat_ms

project = "boat_ms"
release = version = _installed_version("boat-mindspore")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
exclude_patterns = ["_build"]

myst_enable_extensions = ["colon_fence", "deflist"]
myst_heading_anchors = 3

default_role = "py:obj"
python_use_unqualified_type_names = True

autodoc_inherit_docstrings = False
autodoc_type_aliases = {"ArrayLike": "ArrayLike"}
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_numpy_docstring = False
napoleon_use_ivar = True  # else a dataclass's fields are described twice, which is a warning

html_theme = "furo"
html_title = f"boat_ms {release}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["wide.css"]

_PUBLIC = "callbacks datasets diagnostics distributed errors linalg methods plots recipes op_utils"


def _run_pages(app):
    if not os.environ.get("SKIP_TUTORIALS"):  # for editing text, once the plots exist
        subprocess.run([sys.executable, Path(app.srcdir, "run_pages.py")], check=True)


def _link_exported(app, env, node, text):
    """Link a name by which the code knows it, such as ``boat_ms.CG``, to its entry."""
    if node["refdomain"] != "py":
        return None
    name, entries = node["reftarget"].removeprefix("boat_ms."), env.get_domain("py").objects
    for module in "boat_ms", "boat_ms.methods", "boat_ms.callbacks", "boat_ms.diagnostics":
        if entry := entries.get(f"{module}.{name}"):
            here = node.get("refdoc", entry.docname)
            return make_refnode(app.builder, here, entry.docname, entry.node_id, text)
    return None


def _require_entries(app, env):
    """Warn of a public name that the reference lacks."""
    listed = {name.rpartition(".")[2] for name in env.get_domain("py").objects}
    for module in boat_ms, *(getattr(boat_ms, name) for name in _PUBLIC.split()):
        for name in sorted({*module.__all__} - listed):
            logging.getLogger(__name__).warning(f"{module.__name__}.{name} has no API entry")


def setup(app):
    app.connect("missing-reference", _link_exported)
    app.connect("env-check-consistency", _require_entries)
    app.connect("builder-inited", _run_pages)
