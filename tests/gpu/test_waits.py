"""What verbose says that a copy to a GPU has waited for. A busy machine only lengthens a wait."""

import re

import pytest
from rig.checks import copy_ranges


@pytest.mark.fake_driver
def test_a_slow_link_is_named(bench, gpu, cached):
    """One batch, since the fake driver would carry earlier ones while it is only being asked."""
    mount = bench.mount("verbose,copy=staged")
    with mount.fault("transfer", delay=100):
        copy_ranges(mount, cached.aligned, "w", gpu, [(0, 4096, 0)])
    assert float(re.search(r"waited (\S+) s for the link", mount.log())[1]) >= 0.05
    assert "waited 0.000 s for the network" in mount.log()
