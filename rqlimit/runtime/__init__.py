"""Running jobs: the worker, its executors, and its supervisor."""
