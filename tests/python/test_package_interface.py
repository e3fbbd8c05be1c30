"""The package's public names and arguments. A release may only add to them."""

import ast
import graphlib
import inspect
import re
import subprocess
from pathlib import Path

import pytest
from package import TOP, built

weightfs = built()

SELECTION = "path, device='cpu', *, framework='torch', names=None, prefix=None"
SIGNATURES = {
    "load": f"({SELECTION}, dtype=None, slices=None, mmap=False, own_storage=None, group=None,"
    " progress=False, options='')",
    "iterate": f"({SELECTION}, dtype=None, slices=None, own_storage=None, progress=False,"
    " options='')",
    "attach": f"({SELECTION}, progress=False)",
    "from_pretrained": "(cls, path, device='cpu', *, shared=False, allow_copy=False,"
    " writable=True, progress=False, **arguments)",
    "publish": "(path, key, build, device='cpu')",
    "prefetch": "(*paths)",
    "describe": "(path)",
    "status": "(path=None)",
    "evict": "(path=None, device=None, *, all=False)",
}


def test_nothing_else_is_public():
    assert {name for name in vars(weightfs) if not name.startswith("_")} == set(SIGNATURES)
    assert set(weightfs.__all__) == {"__version__", *SIGNATURES}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_arguments(name):
    parameters = inspect.signature(getattr(weightfs, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]


def test_the_extension_uses_public_names_alone():
    symbols = subprocess.check_output(["nm", "--dynamic", weightfs._native.__file__], text=True)
    ours = [line.split(None, 1)[1] for line in symbols.splitlines() if " wfs_" in line]
    assert len(ours) > 30
    assert [name for name in ours if not re.fullmatch(r"\w+@WEIGHTFS_[\d.]+", name)] == []


def test_imports_point_one_way():
    """Those inside functions count too."""
    top = TOP / "src/python/weightfs"
    rooms = ["_load", "_share", "_cow", "_integrations", "_unedited"]
    graph = {
        path: {
            file
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.level
            for named in [Path(path.parents[node.level - 1], *(node.module or "").split("."))]
            for module in (named, *(named / each.name for each in node.names))
            if (file := module.with_suffix(".py")).exists()
        }
        for path in top.glob("*/*.py")
    }
    assert top / "_cow/holdings.py" in graph[top / "_unedited/loads.py"]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)
    for path, imported in graph.items():
        allowed = rooms[: rooms.index(path.parent.name) + 1]
        assert all(other.parent.name in allowed for other in imported), path
