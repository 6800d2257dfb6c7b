"""Fixtures that run real workers."""
