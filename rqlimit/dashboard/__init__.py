"""The dashboard, as an ASGI app."""

from rqlimit._extras import needs_extra

with needs_extra("dashboard"):
    from rqlimit.dashboard.web import create_app

__all__ = ["create_app"]
