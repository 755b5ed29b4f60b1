import dataclasses
import re
import tomllib
from pathlib import Path

import pytest

import kit
import robust_trainer
from robust_trainer import GuardConfig, Incident
from robust_trainer.checkpoints.state_file import SavedState
from robust_trainer.incidents import DEFAULT_SEVERITY, finding
from robust_trainer.monitor.status import Status

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_the_examples_run(code):
    exec(code, {"model": kit.causal_lm(), "dataset": kit.dataset("Trainer")})


def test_the_incidents_page_is_in_step_with_the_code():
    entry = r"^### `(\w+)`\n\n\*\*(Info|Warning|Error)\.\*\* (?:.+\n)+\nWhat to do: \w"
    entries = re.findall(entry, page("incidents.md"), re.MULTILINE)
    assert sorted((code, severity.lower()) for code, severity in entries) == sorted(DEFAULT_SEVERITY.items())
    source = "".join(file.read_text() for file in (ROOT / "robust_trainer").rglob("*.py") if file.stem != "incidents")
    assert [code for code in DEFAULT_SEVERITY if f'"{code}"' not in source] == []


def test_each_message_leads_to_its_entry():
    for code in DEFAULT_SEVERITY:
        file, anchor = str(finding(code, "it happened.")).split()[-1].split("#")
        assert anchor == code and f"\n### `{anchor}`\n" in (ROOT / file).read_text()
    assert str(Incident("a_users_code", "warning", 1, "it happened.")).endswith("it happened.")


def test_the_version_is_the_same_everywhere():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert robust_trainer.__version__ == version == re.search(r"\n## (\d.+)", (ROOT / "CHANGELOG.md").read_text())[1]


def test_the_configuration_page_is_in_step_with_the_code():
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \|", page("configuration.md"), re.MULTILINE)
    assert {name: eval(default) for name, default in rows} == dataclasses.asdict(GuardConfig())


def test_every_field_of_the_state_file_is_documented():
    assert [
        each.name for each in dataclasses.fields(SavedState) if f"`{each.name}`" not in page("checkpoints.md")
    ] == []


@pytest.mark.parametrize("source", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(source):
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", source.read_text())):
        text = (source.parent / (file or source.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.+)$", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", ["sft.py", "grpo.py"])
def test_the_example_scripts_differ_from_stock_in_one_import(name):
    lines = (ROOT / "examples" / name).read_text().splitlines()
    (line,) = (line for line in lines if "robust_trainer" in line)
    exec(line.replace("robust_trainer", "trl"), {})


def test_every_field_of_the_status_file_is_documented():
    assert [each.name for each in dataclasses.fields(Status) if f"`{each.name}`" not in page("survival.md")] == []
