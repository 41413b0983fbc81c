"""Decorators that skip a test when an environment variable is 1."""

import os
import unittest

TEST_WITH_ROCM = os.environ.get("APEX_TEST_WITH_ROCM") == "1"
SKIP_FLAKY_TEST = os.environ.get("APEX_SKIP_FLAKY_TEST") == "1"

skipIfRocm = unittest.skipIf(TEST_WITH_ROCM, "APEX_TEST_WITH_ROCM is set")
skipFlakyTest = unittest.skipIf(SKIP_FLAKY_TEST, "APEX_SKIP_FLAKY_TEST is set")
