import gc
import json
import os
import random
import sys
from collections import defaultdict
from functools import partial

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or torch 2.6 starts a pool in each process
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")  # transformers 4 reports to all by default

import pytest

from robust_trainer import incidents
from robust_trainer.checks.base import Run
from robust_trainer.checks.runner import Runner
from robust_trainer.messages import check_skipped

collect_ignore = [] if "unsloth" in sys.modules else ["stacks/test_unsloth.py"]  # `make test-unsloth` runs it


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """Runs each test in a folder of its own, with none of the settings that a user or another test exported."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("ROBUST_TRAINER_", "ACCELERATE_"))]:
        monkeypatch.delenv(name)


_BROKEN_CHECKS = pytest.StashKey()


@pytest.fixture(autouse=True, scope="session")
def _note_broken_checks(request, tmp_path_factory):
    """Notes each check that raises in a file, which forked ranks share, whatever becomes of its incident."""
    notes = request.config.stash[_BROKEN_CHECKS] = tmp_path_factory.mktemp("broken_checks") / "notes.jsonl"
    broken_check = check_skipped.broken_check

    def noted(*args):
        incident = broken_check(*args)
        with notes.open("a") as file:
            print(json.dumps({"details": incident.details}), file=file)
        return incident

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check_skipped, "broken_check", noted)
        yield


class _MadeByRun(incidents.Incident):
    """Marks what `run.finding` has made."""


@pytest.fixture(autouse=True, scope="session")
def _built_in_checks_use_run_finding():
    """A built-in check that yields an incident from anywhere else counts as broken, and so fails its test."""
    finding, collect = Run.finding, Runner._collect

    def vetted(produce, *args):
        for item in produce(*args) or ():
            if type(item) is incidents.Incident and item.code != "check_skipped":
                raise TypeError(f"it yielded {item.code} without run.finding(...)")
            yield incidents.Incident(**vars(item)) if isinstance(item, _MadeByRun) else item

    def marked(run, *args, **details):
        made = finding(run, *args, **details)
        return _MadeByRun(**vars(made)) if made.code in incidents.DEFAULT_SEVERITY else made

    def collected(runner, active, step, produce, *args):
        return collect(runner, active, step, produce if active.is_users else partial(vetted, produce), *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "finding", marked)
        patch.setattr(Runner, "_collect", collected)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fails a test in which a check raised. A process that the test launched tells of that in its incidents.jsonl."""
    notes = item.config.stash[_BROKEN_CHECKS]
    try:
        result = yield
        files = [notes, *item.funcargs["tmp_path"].rglob(incidents.INCIDENTS_FILE)]
        broken = [details for file in files for details in _broken_checks_in(file)]
    finally:
        notes.unlink(missing_ok=True)
    if broken and not item.get_closest_marker("breaks_a_check"):
        pytest.fail(
            f"{broken[0]['check']} raised:\n{broken[0]['traceback']}\nA check that steps aside by design raises "
            "CannotCheck, or gives check_skipped a phrase. Mark a test that breaks one on purpose with breaks_a_check.",
            pytrace=False,
        )
    return result


def _broken_checks_in(file):
    lines = file.read_bytes().splitlines() if file.is_file() else []
    return [json.loads(line)["details"] for line in lines if b'"broken": true' in line]


def pytest_configure(config):
    config.addinivalue_line("markers", "breaks_a_check: makes a check raise on purpose, which fails any other test")


def pytest_addoption(parser):
    parser.addoption("--variants", type=int, help="run at most so many variants of each test, always the same ones")
    parser.addoption("--variants-in", action="append", default=[], help="a folder to which --variants is confined")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not (most := config.getoption("variants")):
        return
    by_test = defaultdict(list)
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    kept = set()
    folders = tuple(config.getoption("variants_in"))
    for name, variants in by_test.items():
        if len(variants) > most and (not folders or name.startswith(folders)):
            variants = random.Random(name).sample(variants, most)
        kept.update(variants)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.freeze()  # every train() collects garbage, and would walk all the imported libraries each time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
