"""Public models for tests, in the Hugging Face cache. As a command, prints a snapshot's path."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

FILES = ("config.json", "model.safetensors")


def snapshot(repository, files=FILES):
    """The directory that holds FILES, which are downloaded unless they are cached."""
    for name in files:
        try:
            path = hf_hub_download(repository, name, local_files_only=True)
        except LocalEntryNotFoundError:
            path = hf_hub_download(repository, name)
    return Path(path).parent


if __name__ == "__main__":
    print(snapshot(sys.argv[1]))
