"""The releases that the tests run on, and the bugs measured in upstream's. Reads package metadata only.

A bug is listed for the releases in which it was seen. Their neighbours may well have it too.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet
from packaging.version import Version

_CORE = ("torch", "transformers", "trl", "accelerate", "datasets", "peft")
# The newest comes first.
TESTED_STACKS = (
    dict(zip(_CORE, ("2.13.0", "5.27.1", "1.20.0", "1.16.0", "5.2.0", "0.22.0"), strict=True)),
    dict(zip(_CORE, ("2.6.0", "4.57.6", "0.24.0", "1.10.1", "4.8.5", "0.17.1"), strict=True)),
    dict(zip(_CORE, ("2.13.0", "5.5.0", "1.5.1", "1.13.0", "4.8.5", "0.19.1"), strict=True)),
    dict(zip(_CORE, ("2.13.0", "5.17.0", "1.15.0", "1.16.0", "4.8.5", "0.22.0"), strict=True)),  # with Unsloth
)


@dataclass(frozen=True, kw_only=True)
class KnownBug:
    """A way in which the `releases` of `package` (a version specifier) go wrong silently, and how to avoid it."""

    package: str
    releases: str
    effect: str
    remedy: str


KNOWN_BUGS = (
    KnownBug(
        package="trl",
        releases=">=1.0.0,<=1.13.0",
        effect="Wrapped packing of an in-memory dataset of over 1,000 rows replaces most tokens with duplicates.",
        remedy="Upgrade trl, or use another packing strategy.",
    ),
    KnownBug(
        package="trl",
        releases=">=0.24.0,<=1.5.1",
        effect="Packing drops a dataset's own `labels` column.",
        remedy="Upgrade trl, or turn packing off for such data.",
    ),
    KnownBug(
        package="transformers",
        releases=">=4.57.6,<5.27.1",
        effect="The last, short accumulation window of an iterable dataset is never applied, and a stream shorter than "
        "one window loops forever.",
        remedy="Upgrade transformers, or make the stream a whole number of windows long.",
    ),
    KnownBug(
        package="transformers",
        releases="==4.57.6",
        effect="Documents packed with `bfd` influence each other in OPT, Falcon and GPT-J.",
        remedy="Upgrade transformers and trl, or turn packing off for these models.",
    ),
    KnownBug(
        package="transformers",
        releases="==5.27.1",
        effect="Resuming a Mixtral or Qwen3-MoE, or loading its best checkpoint at the end, leaves the experts at "
        "their base values.",
        remedy="Load the model from the checkpoint with `from_pretrained` first.",
    ),
    KnownBug(
        package="deepspeed",
        releases="==0.17.6",
        effect="ZeRO 1 to 3 apply non-finite gradients while logging a finite norm, unless the overflow check is on.",
        remedy="Upgrade deepspeed.",
    ),
)


def installed() -> dict[str, str]:
    """The version of each package that matters here and is installed."""
    versions = {}
    for package in ("robust-trainer", *_CORE, "deepspeed"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def untested(versions: Mapping[str, str]) -> dict[str, str]:
    """What the nearest tested stack has where `versions` differs: empty for a tested stack, in any build of torch."""
    public = {package: Version(Version(text).public) for package, text in versions.items()}
    differences = (
        {package: tested for package, tested in stack.items() if public.get(package) != Version(tested)}
        for stack in TESTED_STACKS
    )
    return min(differences, key=len)


def newer_than_tested(versions: Mapping[str, str]) -> dict[str, str]:
    """The libraries, other than torch, whose minor release came after the newest tested stack."""
    return {
        package: versions[package]
        for package, newest in TESTED_STACKS[0].items()
        if package != "torch" and package in versions and _minor(versions[package]) > _minor(newest)
    }


def known_bugs(versions: Mapping[str, str]) -> list[KnownBug]:
    """The bugs that were measured in these releases."""
    return [
        bug
        for bug in KNOWN_BUGS
        if bug.package in versions and Version(versions[bug.package]).base_version in SpecifierSet(bug.releases)
    ]


def _minor(release: str) -> tuple[int, ...]:
    return Version(release).release[:2]
