"""Helpers for the tests of Apex and of its clients."""
