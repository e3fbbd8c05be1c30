"""Prints the tensors with the largest values, of a model that need not fit in memory.

usage: python outliers.py PATH, where PATH may be a URL such as hf://openai-community/gpt2
"""

import sys

import numpy as np
import weightfs


def main(path: str) -> None:
    largest = {
        name: float(np.abs(array).max())
        for name, array in weightfs.iterate(path, framework="numpy", dtype="float32")
        if array.size and array.dtype == np.float32
    }
    for name in sorted(largest, key=largest.__getitem__, reverse=True)[:5]:
        print(f"{largest[name]:10.4g}  {name}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
