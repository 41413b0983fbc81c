"""Fixtures that the tests of Apex and of its clients import."""
