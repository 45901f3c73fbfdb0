"""Test data that lives beside the checkout, in `../shared`."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def missing(reason):
    """Skip for want of something that a user's machine may lack. In CI nothing may be skipped."""
    if os.environ.get("MIDSTREAM_TEST_STRICT"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def shared_path(name):
    path = SHARED / name
    if not path.exists():
        missing(f"../shared/{name} is absent")
    return path
