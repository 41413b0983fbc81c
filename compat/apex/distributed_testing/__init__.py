"""Base classes for tests that run on several ranks."""

from apex._probing import importing_getattr

__all__ = ["DistributedTestBase", "NcclDistributedTestBase", "UccDistributedTestBase"]
# They load on first use, because importing torch's test framework changes global settings.
__getattr__ = importing_getattr(__name__, (), **dict.fromkeys(__all__, "distributed_test_base"))
