"""Under gVisor, /proc does not say which pages of a private mapping the program has changed."""

from rig.models import Model
from rig.paths import MIB
from test_run import AS_ROOT, assert_counts, run

HIDES = 'mount --bind /dev/null /proc/$$/pagemap && exec "$@"'


@AS_ROOT
def test_a_private_mapping_is_staged_from_the_programs_own_pointer(gpu, tmp_path):
    script = """
    assert not open("/proc/self/pagemap", "rb").read(8)
    address = map_file(path)
    check(address + 3, 8 * MIB)
    ctypes.memset(address + 4 * MIB + 17, 0, 100)
    check(address + 5, 8 * MIB - 1)
    check(address + 4 * MIB, MIB)
    check(map_file(path, mmap.MAP_SHARED), 8 * MIB)
    own = ctypes.create_string_buffer(b"x" * 2 * MIB)
    check(ctypes.addressof(own), 2 * MIB)
    """
    model = Model(tmp_path, "model", {"w": 8 * MIB})
    found = run(script, model.path, wrapper=["unshare", "--mount", "sh", "-c", HIDES, "-"])
    assert_counts(found, 4, not_a_file=1)
