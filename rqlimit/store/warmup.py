"""For a process whose first request cannot wait."""

import importlib


def load_driver() -> None:
    """Do now what a first TLS or Unix connection otherwise would. On a busy machine it takes seconds."""
    importlib.import_module("redis")
