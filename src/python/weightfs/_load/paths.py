"""Paths as users give them, which may be URLs."""

import os
import re
import urllib.parse

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def scheme_of(path: str) -> str | None:
    """None for what is no URL."""
    found = re.match(r"(hf|s3|https?)://", path, re.IGNORECASE)
    return found[1].lower() if found else None


def path_text(path: Path) -> str:
    text = os.fsdecode(path)
    mangled = re.match(r"(hf|s3|https?):/(?!/)", text, re.IGNORECASE)
    if mangled and not os.path.lexists(mangled[0]):
        raise ValueError(
            f"{mangled[0]}... has lost a slash of {mangled[0]}/, as a URL does in pathlib.Path; "
            "give it as a str"
        )
    return text


def path_bytes(path: Path) -> bytes:
    return os.fsencode(path_text(path))


def is_web(url: str) -> bool:
    return scheme_of(url) in ("http", "https")


def without_secrets(url: str) -> str:
    if not is_web(url):
        return url
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
