"""Files that other people's tools wrote, against what the reference libraries read from them."""

import hashlib
import json

import pytest

np = pytest.importorskip("numpy")
from oracles import tensor_files  # noqa: E402


def test_every_checkpoint_of_the_corpus_is_served_as_its_library_reads_it(corpus, mount):
    expected = json.loads((corpus / "expected.json").read_text())
    mounted = mount(corpus / "files")
    assert expected
    for checkpoint, tensors in expected.items():
        served = {
            name: {"dtype": dtype, "shape": shape, "sha256": hashlib.sha256(data).hexdigest()}
            for name, (dtype, shape, data) in tensor_files(mounted, checkpoint).items()
        }
        # The answers leave out NumPy's arrays in pickles.
        if checkpoint.startswith("pytorch") and "numpy" in checkpoint:
            served = {name: served.get(name) for name in tensors}
        assert served == tensors, checkpoint


def test_numpy_loads_every_tensor_of_the_corpus(corpus, mount):
    mounted = mount(corpus / "files")
    for checkpoint, tensors in json.loads((corpus / "expected.json").read_text()).items():
        for tensor in mounted.meta(checkpoint)["tensors"]:
            array = np.load(mounted / "npy" / checkpoint / f"{tensor['file']}.npy")
            assert list(array.shape) == tensor["shape"]
            if tensor["name"] in tensors and not tensor["dtype"].startswith(("BF16", "F8", "Q")):
                digest = hashlib.sha256(array.tobytes()).hexdigest()
                assert digest == tensors[tensor["name"]]["sha256"]
