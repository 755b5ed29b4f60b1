"""Follows each page of the manual as its reader would.

A Python block that begins with a file's name is saved under it, and any other block of Python or shell is run. A block
without a language shows output, which must be what the block before it has printed, but for its numbers.
"""

import os
import re
import sys
from pathlib import Path

import pytest

import kit
from kit.faults import trained
from robust_trainer.launch.checks_file import ChecksFiles
from tests.launch.processes import call

pytestmark = pytest.mark.stackless
ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
NETWORK = {"getting-started.md": pytest.mark.network}


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shape(line):
    return re.sub(r"\d[\d.,]*(e-\d+)?", "0", line.strip())


@pytest.mark.parametrize("page", [pytest.param(page, id=page.stem, marks=NETWORK.get(page.name, ())) for page in PAGES])
def test_the_scripts_run_and_print_what_the_page_shows(page):
    variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "0"}
    variables["HF_HOME"] = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    blocks = blocks_of(page)
    assert {language for language, _ in blocks} & {"python", "bash"}
    printed = ""
    for language, text in blocks:
        if named := re.match(r"# (\w+\.py)\n", text):
            Path(named[1]).write_text(text)
            assert any(named[1] in other for kind, other in blocks if kind == "bash")
        elif language == "python":
            exec(text, {"__name__": "__main__"})
        elif language == "bash":
            result = call("bash", "-e", "-c", f"exec 2>&1\n{text}", **variables)
            assert result.returncode == 0, result.stdout
            printed = shape(result.stdout)
        elif not language:
            assert [line for line in text.splitlines() if shape(line) not in printed] == [], printed


def test_the_readme_shows_only_what_the_manual_does_and_a_check_that_works():
    blocks = blocks_of(ROOT / "README.md")
    manual = "".join(page.read_text() for page in PAGES)
    shown = [line for language, text in blocks if not language for line in text.splitlines()]
    assert shown and [line for line in shown if line not in manual] == []
    (source,) = (text for language, text in blocks if language == "python")
    Path("team.py").write_text(source)
    model = kit.causal_lm(initializer_range=1.0, hidden_size=64)
    assert "loss_ceiling" in kit.alarms(trained(model=model, checks=ChecksFiles([Path("team.py")]).new_checks()))
