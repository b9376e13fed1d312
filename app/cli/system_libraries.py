"""Explains an import that failed because the host lacks a shared library that pygraphviz links."""

from collections.abc import Iterator
from contextlib import contextmanager

from passlens.compiler.api import InputError

DEBIAN_PACKAGES = "fontconfig-config libexpat1 libglib2.0-0 libx11-6 libxext6 libxrender1"


@contextmanager
def explain_missing_library() -> Iterator[None]:
    """Turn a failure to load pygraphviz's extension module into an InputError that names the packages to install."""
    try:
        yield
    except ImportError as error:
        if error.name != "_graphviz":
            raise
        raise InputError(
            f"cannot load Graphviz, which draws the graphs: {error}\n"
            "Install the system libraries glib, expat, X11, Xext and Xrender. On Debian or Ubuntu:\n"
            f"  apt-get install {DEBIAN_PACKAGES}"
        ) from None
