"""The Jinja environment and the paths of the static files."""

from hashlib import blake2b
from importlib.resources import files
from pathlib import Path

from fastapi import Request
from fastapi.templating import Jinja2Templates


def get_root_path(request: Request) -> str:
    """Return the proxy's path prefix for `request`, with which every generated URL starts."""
    return str(request.scope.get("root_path", ""))


_PACKAGE = Path(str(files("passlens")))
STATIC = _PACKAGE / "static"
_FILES = sorted(path for path in STATIC.rglob("*") if path.is_file())
ASSETS = "/assets/" + blake2b(b"".join(map(Path.read_bytes, _FILES)), digest_size=6).hexdigest()
"""A second mount of the static files, whose path contains their hash, so that browsers can cache them permanently."""
templates = Jinja2Templates(
    _PACKAGE / "templates",
    context_processors=[lambda request: {"root": get_root_path(request), "assets": get_root_path(request) + ASSETS}],
)
templates.env.globals["run_sheets"] = "run", "sidebar", "graph", "text"
templates.env.globals["run_scripts"] = [
    path.relative_to(STATIC).as_posix()
    for path in _FILES
    if path.is_relative_to(STATIC / "js" / "run") or path.parent.name == "lib"
]
