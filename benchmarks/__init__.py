"""Measures rqlimit beside other queues, in one run on one machine. Start it with `scripts/bench`."""
