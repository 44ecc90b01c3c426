"""What the fork server also does for the tests, but not for the benchmarks."""

import os

import pytest  # noqa: F401  (A child imports it with the main script, or with a test's module.)

import tests.preload  # noqa: F401

# A launch syncs dozens of files, which only a power cut could tell from not syncing them. A closed descriptor still
# raises, and lab/scripts/noting_syncs.py still sees each call.
os.fsync = os.fstat
