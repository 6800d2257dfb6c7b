"""For testing code that uses rqlimit, with no Redis server and no waiting."""

from rqlimit.testing.sandbox import Sandbox
from rqlimit.testing.stand_in import StandIn, as_job

__all__ = ["Sandbox", "StandIn", "as_job"]
