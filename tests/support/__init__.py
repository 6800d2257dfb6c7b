"""Servers, a faulty network and workers for the tests."""
