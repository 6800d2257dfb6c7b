"""A backend for django.tasks. It needs Django 6, and so Python 3.12."""

from rqlimit._extras import needs_extra

with needs_extra("django"):
    from rqlimit.contrib.django.backend import Backend
    from rqlimit.contrib.django.bridge import options

__all__ = ["Backend", "options"]
