"""The directory of the caches on disk, which are all safe to delete."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory(name: str) -> Path:
    """Return the directory of the cache `name`, which may not exist yet."""
    return Path(os.environ.get("PASSLENS_CACHE") or platformdirs.user_cache_path("passlens")) / name
