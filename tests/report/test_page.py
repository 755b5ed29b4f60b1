import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from robust_trainer.report import page, runs
from robust_trainer.report.diagnosis import diagnose
from tests.report.folders import GUARDED, NAN, call, changed, history, rl_history, write_incident, write_log

pytestmark = pytest.mark.stackless


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        assert call(path, "--html", "pages/report.html")[0] in (0, 1)
        self.feed(Path("pages/report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_complete_in_order_and_self_contained():
    write_incident("data_summary", 0, "info", message="32 rows.")
    write_incident("step_skipped", 50)
    write_log(rl_history(**GUARDED), "out")
    shown = Page("out")
    parts = ["Cannot tell", "it happened.", "Loss", "Gradient norm", "Learning rate", "Non-finite", "Reward", "32 rows"]
    assert sorted(parts, key=shown.text.index) == parts
    links = [value for _, attrs in shown.tags for name, value in attrs.items() if name in ("src", "href")]
    assert len(links) == 6
    assert all(link.startswith("data:image/svg+xml;base64,") for link in links)


def test_sample_text_stays_text():
    sample = "</p><script>alert(1)</script><img src=x> {{ 7 * 7 }} $\\bad$"
    write_incident(sample, 1, message=sample, samples=[sample], **{sample: "\ud800"})
    shown = Page("out")
    assert not {"script", "img"} & {tag for tag, _ in shown.tags}
    assert shown.text.count(sample) >= 3


def test_incidents_and_non_finite_values_are_marked_at_their_steps():
    write_incident("step_skipped", 50)
    write_incident("diverged", 220, onset=200)
    write_log(changed(history(), 70, 70, grad_norm=NAN), "out")
    diagnosis = diagnose(runs.load(Path("out")))
    [axes] = page.figure({"grad_norm": diagnosis.run.log.series("grad_norm")}, diagnosis).axes
    assert sorted(list(line.get_xdata()) for line in axes.lines[1:]) == [[50, 50], [70], [220, 220]]
    assert [(span.get_x(), span.get_width()) for span in axes.patches] == [(200, 20)]


def test_a_log_without_a_plottable_value_still_gives_a_page():
    assert "non_finite_weights" in Page(write_log([{"step": 1, "loss": NAN, "learning_rate": 1e308}])).text


def test_thinning_keeps_a_lone_spike():
    kept = page.thinned([(step, 99.0 if step == 12_345 else step % 7) for step in range(50_000)])
    assert (12_345, 99.0) in kept
    assert len(kept) <= 2000


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, _, err = call(write_log(history()), "--html", "report.html")
    assert (code, err.count("\n")) == (2, 1)
    assert "robust-trainer[report]" in err


@pytest.mark.parametrize("target", [".", "trainer_state.json"])
def test_a_bad_target_is_refused_and_the_log_kept(target):
    log = write_log([{"step": 1, "train_loss": 1.0}])
    before = log.read_bytes()
    code, _, err = call(log, "--html", target)
    assert (code, err.count("\n"), log.read_bytes()) == (2, 1, before)


def test_the_page_replaces_the_old_one_in_one_move():
    Path("old.html").write_text("old")
    Path("link.html").symlink_to("old.html")
    with Path("old.html").open() as reader:
        assert call(write_log(history()), "--html", "link.html")[0] == 0
        assert reader.read() == "old"
    assert Path("link.html").is_symlink() and "<html" in Path("old.html").read_text()
    assert list(Path().glob("_old.html*")) == []
