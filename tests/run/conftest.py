"""These tests use a real GPU if there is one, else the fake driver."""

from rig.fixtures import *  # noqa: F403
