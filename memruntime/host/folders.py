"""Where the library keeps files of its own."""

from __future__ import annotations

from pathlib import Path


def cache_folder() -> Path:
    import platformdirs  # it is slow to import

    return platformdirs.user_cache_path("memruntime", appauthor=False)
