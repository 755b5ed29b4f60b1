"""`robust-trainer explain`: what each incident code means, and what to do about it.

The text is in `explanations.toml`, from which the manual's page of incidents is made too.
"""

import sys
import textwrap
from importlib.resources import files

import msgspec

from .incidents import DEFAULT_SEVERITY, did_you_mean
from .runtime.text import print_output

_WIDTH = 100


class Entry(msgspec.Struct, frozen=True):
    """The explanation of one code.

    Attributes:
        meaning: Its first sentence can stand alone in a list.
        details: The keys of the incident's `details` that a program may rely on.
    """

    meaning: str
    remedy: str
    details: list[str] = []


def families() -> dict[str, dict[str, Entry]]:
    """The entries by code, under the headings of the manual."""
    text = files(__package__).joinpath("explanations.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, dict[str, Entry]])


def run(code: str | None) -> int:
    """Prints the entry of a code, or without one the list of all, and returns the exit code."""
    if code is None:
        print_output(_listing())
        return 0
    code = code.strip("[]").lower()  # as a message shows it
    for entries in families().values():
        if code in entries:
            print_output(_explanation(code, entries[code]))
            return 0
    advice = did_you_mean(code, DEFAULT_SEVERITY)
    print(f"robust-trainer explain: {code!r} is no built-in code. {advice}", file=sys.stderr)
    return 2


def _explanation(code: str, entry: Entry) -> str:
    severity = DEFAULT_SEVERITY[code]
    paragraphs = [f"{code} ({severity} by default)", entry.meaning, f"What to do: {entry.remedy}"]
    if entry.details:
        paragraphs.append(f"The incident's details have: {', '.join(entry.details)}.")
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    silencing = [
        "To silence it, set the variable, or give the trainer the argument:",
        f"  ROBUST_TRAINER_SEVERITY={code}=ignore",
        f'  guard=robust_trainer.GuardConfig(severity={{"{code}": "ignore"}})',
    ]
    return "\n\n".join([*map(wrapper.fill, paragraphs), "\n".join(silencing)])


def _listing() -> str:
    lines = []
    for family, entries in families().items():
        lines.append(family)
        for code, entry in entries.items():
            first_sentence = entry.meaning.partition(". ")[0].removesuffix(".")
            lines.append(f"  {code:<25} {DEFAULT_SEVERITY[code]:<8} {first_sentence}.")
        lines.append("")
    return "\n".join([*lines, "For the meaning and the remedy of one, run: robust-trainer explain CODE"])
