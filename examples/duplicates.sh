#!/bin/sh
# Prints the tensors that have the same bytes as another one, in any checkpoint below DIRECTORY, such
# as tied weights or the layers that a fine-tune left alone. In a mount, each tensor is a file.
set -eu
directory=${1:?usage: duplicates.sh DIRECTORY}

mountpoint=$(mktemp -d)
trap 'rmdir "$mountpoint"' EXIT
weightfs "$directory" "$mountpoint"
trap 'fusermount3 -u -z "$mountpoint" && rmdir "$mountpoint"' EXIT
trap 'exit 1' HUP INT TERM

hashes=$(cd "$mountpoint/tensors" && find . -type f -exec sha256sum {} +)
printf '%s\n' "$hashes" | sort | uniq --check-chars=64 --all-repeated=separate | cut -c 69-
