"""Names that mean the same in every process."""

from __future__ import annotations

import sys
from pathlib import Path


def importable_module(module: str) -> str:
    """The name under which a worker imports `module`, also when it runs as a script."""
    if module not in ("__main__", "__mp_main__"):
        return module
    script = sys.modules[module]
    if spec := getattr(script, "__spec__", None):
        return str(spec.name)
    if not (file := getattr(script, "__file__", None)):
        return module
    path = Path(file).resolve().with_suffix("")
    root = path.parent
    while (root / "__init__.py").exists():
        root = root.parent
    return ".".join(path.relative_to(root).parts)
