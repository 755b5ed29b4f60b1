"""Makes the entries of docs/incidents.md from the package's explanations: `python -m kit.manual`."""

import textwrap
from pathlib import Path

from robust_trainer.explain import families
from robust_trainer.incidents import DEFAULT_SEVERITY

PAGE = Path(__file__).parents[1] / "docs" / "incidents.md"
MARK = "<!-- `make docs` writes the rest of this page from robust_trainer/explanations.toml. -->"


def page():
    """The page's own opening, followed by the entries."""
    paragraphs = [MARK]
    for family, entries in families().items():
        paragraphs.append(f"## {family}")
        for code, entry in entries.items():
            paragraphs += [f"### `{code}`", f"**{DEFAULT_SEVERITY[code].capitalize()}.** {entry.meaning}"]
            paragraphs.append(f"What to do: {entry.remedy}")
            if entry.details:
                paragraphs.append(f"Details: {', '.join(f'`{key}`' for key in entry.details)}.")
    wrapper = textwrap.TextWrapper(120, break_long_words=False, break_on_hyphens=False)
    return PAGE.read_text().partition(MARK)[0] + "\n\n".join(map(wrapper.fill, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
