"""extract.py DIRECTORY FILE...: writes out each tensor as the safetensors package reads it."""

import sys
from pathlib import Path

import safetensors

directory = Path(sys.argv[1])
directory.mkdir()
for file in sys.argv[2:]:
    for name, tensor in safetensors.deserialize(Path(file).read_bytes()):
        (directory / name).write_bytes(tensor["data"])
