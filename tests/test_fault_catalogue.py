import importlib

import pytest

from kit.catalogue import FAULTS, HEALTHY
from kit.catalogue.cases import OURS, STOCK, Healthy
from kit.catalogue.judge import judge
from kit.catalogue.observe import Seen, observe

pytestmark = pytest.mark.stackless
CASES = {case.title: case for case in [*FAULTS, *HEALTHY]}

CONTAINED = {
    "NaN loss once, gone on a second try",
    "NaN loss on one batch",
    "NaN loss on the first step",
    "NaN loss on five steps in a row",
    "Infinite loss in one micro-batch of two",
    "NaN loss in SFT with LoRA",
    "Finite loss with NaN gradients",
    "One row overflows an activation",
    "One NaN feature reaches BatchNorm",
    "One batch has every label masked",
    "A gradient turns NaN after clipping",
    "Loss spike of 1e6, clipped",
    "The embeddings are zeroed",
    "The newest checkpoint's weights are cut short",
    "Its optimizer file is cut short",
    "Its trainer_state.json is missing",
    "It holds NaN weights",
    "Resuming a Mixtral resets its experts",
    "A NaN evaluation batch decides the best model",
    "The highest error rate is taken for the best",
    "GRPO: NaN loss on one step",
    "GRPO: one reward is NaN",
    "RLOO: one reward is -Inf",
    "One batch does not fit in memory",
    "An earlier run left a higher checkpoint",
}
MISSED = {
    "The loss changes sign at step 60",
    "Class labels are shuffled",
    "The rows come from another tokenizer",
    "GRPO: the reward has the wrong sign",
}


def test_the_catalogue_has_its_size_and_no_case_twice():
    assert len(FAULTS) >= 40 and len(HEALTHY) >= 15
    assert len(CASES) == len({case.run for case in CASES.values()}) == len(FAULTS) + len(HEALTHY)


@pytest.fixture(autouse=True, scope="module")
def _loud_imports():
    """These libraries warn when they are first imported, which would count against the subject that runs first."""
    for name in ("bitsandbytes", "deepspeed"):
        importlib.import_module(name)


@pytest.mark.parametrize("title", [case.title for case in FAULTS])
def test_each_fault_has_its_outcome(title):
    expected = "contained" if title in CONTAINED else "missed" if title in MISSED else "named"
    assert judge(CASES[title], observe(CASES[title], OURS), None)[0] == expected


@pytest.mark.parametrize("title", [case.title for case in HEALTHY])
def test_each_healthy_run_is_quiet(title):
    seen = observe(CASES[title], OURS)
    assert judge(CASES[title], seen, observe(CASES[title], STOCK) if seen.warnings else Seen())[0] == "quiet"


@pytest.mark.parametrize(
    ("title", "stock", "ours"),
    [
        ("It holds NaN weights", ("missed", ""), ("contained", "")),
        ("No row ends with EOS", ("missed", ""), ("named", "")),
        ("Resuming into a model with fewer layers", ("named", ""), ("named", "")),
        ("Stopped and resumed", ("quiet", ""), ("quiet", "")),
    ],
)
def test_real_runs_are_judged_by_their_outcome(title, stock, ours):
    case = CASES[title]
    seen = [observe(case, subject) for subject in (STOCK, OURS)]
    assert [judge(case, each, seen[0]) for each in seen] == [stock, ours]


def test_a_warning_counts_only_if_it_points_at_the_fault():
    case = CASES["NaN loss on one batch"]
    assert judge(case, Seen(["the gradient is nan"]), Seen()) == ("named", "")
    assert judge(case, Seen(["more information on inference"]), Seen()) == ("missed", "")


@pytest.mark.parametrize(
    ("seen", "outcome"),
    [(Seen(["2 workers"]), "quiet"), (Seen(["drift"]), "false alarm"), (Seen(error="KeyError: 0"), "false alarm")],
)
def test_a_healthy_run_may_say_only_what_stock_says(seen, outcome):
    assert judge(HEALTHY[0], seen, Seen(["16 workers"]))[0] == outcome


def test_a_printed_alarm_is_a_warning_and_an_all_clear_is_none():
    lines = ["No failures detected", "Rollbacks: 0", "{'loss': 'nan'}", "Rolled back to step 40"]
    assert observe(Healthy("prints", lambda _: print(*lines, sep="\n")), STOCK).warnings == lines[-1:]
