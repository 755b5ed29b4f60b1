"""Which upstream releases are installed. Reads package metadata only, so it imports no torch."""

from __future__ import annotations

from importlib.metadata import version

from packaging.version import Version


def at_least(package: str, release: str) -> bool:
    """Whether the installed `package` is `release` or later; a development build counts as its release."""
    return Version(version(package)).release >= Version(release).release


TRANSFORMERS_5 = at_least("transformers", "5")
