"""The manual is in step with the code. `test_manual_scripts.py` runs its scripts."""

import dataclasses
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import robust_trainer
from kit import manual
from robust_trainer import Check, GuardConfig
from robust_trainer.checkpoints.state_file import SavedState
from robust_trainer.monitor.status import Status
from tests.report.folders import history, report, write_log

pytestmark = pytest.mark.stackless
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_incidents_page_is_made_from_the_explanations():
    assert page("incidents.md") == manual.page(), "run `make docs`"


def test_the_version_is_the_same_everywhere():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert robust_trainer.__version__ == version == re.search(r"\n## (\d.+)", (ROOT / "CHANGELOG.md").read_text())[1]


def test_the_configuration_page_has_every_setting_and_every_hook():
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \|", page("configuration.md"), re.MULTILINE)
    assert {name: eval(default) for name, default in rows} == dataclasses.asdict(GuardConfig())
    hooks = {name: each for name, each in vars(Check).items() if name.startswith(("on_", "before_"))}
    calls = [f"{name}({', '.join(list(inspect.signature(each).parameters)[1:])})" for name, each in hooks.items()]
    assert re.findall(r"^\| `(\w+\(.*\))` \|", page("configuration.md"), re.MULTILINE) == calls


def test_every_field_of_the_formats_is_documented():
    names = [each.name for record in (SavedState, Status) for each in dataclasses.fields(record)]
    names += report(write_log(history()))
    assert [name for name in names if f"`{name}`" not in page("files.md")] == []


@pytest.mark.parametrize("source", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(source):
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", source.read_text())):
        text = (source.parent / (file or source.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.+)$", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_contributors_page_and_the_source_name_only_files_that_exist():
    files = [str(file) for folder in ("robust_trainer", "tests") for file in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", page("contributing.md"))
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
    pages = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", Path(file).read_text())}
    assert [name for name in pages if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("name", ["sft.py", "grpo.py"])
def test_the_example_scripts_differ_from_stock_in_one_import(name):
    lines = (ROOT / "examples" / name).read_text().splitlines()
    (line,) = (line for line in lines if "robust_trainer" in line)
    exec(line.replace("robust_trainer", "trl"), {})
