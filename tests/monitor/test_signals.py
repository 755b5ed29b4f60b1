"""Real signals, sent to real processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import transformers

import kit
from kit.faults import On, break_weights_at, trained
from kit.mishaps import KEYBOARD_INTERRUPT, RARELY, at, forked, saved_steps, sender, started
from robust_trainer.upstream.versions import TRANSFORMERS_5
from tests.report.folders import report

KILLED = -signal.SIGTERM


def ending(code="interrupted"):
    said = report()
    return said["status"], next(each for each in said["findings"] if each["code"] == code)["message"]


def assert_resumes_exactly(kind="Trainer", model=kit.causal_lm, **settings):
    settings = RARELY | settings
    resumed = trained(kind, model=model(), resume=True, **settings)
    unbroken = trained(kind, model=model(), stock=True, output_dir="unbroken", **settings)
    assert kit.same(kit.weights(resumed), kit.weights(unbroken))
    assert kit.same(resumed.optimizer.state_dict(), unbroken.optimizer.state_dict())
    assert (report()["status"], report()["verdict"]) == ("finished", "healthy")


def with_dropout():
    return kit.causal_lm(attention_dropout=0.2)


@pytest.mark.parametrize(
    ("event", "step", "saved"),
    [
        ("step_begin", 0, []),
        ("step_begin", 1, [1]),
        ("substep_end", 2, [2]),
        ("pre_optimizer_step", 2, [3]),
        ("optimizer_step", 4, [5]),
        ("step_end", 6, [6]),
        ("log", 9, [9]),
        ("step_end", 4, [4]),
        ("epoch_end", 4, [4]),
        ("epoch_begin", 8, [8]),
    ],
)
def test_sigterm_at_any_point_saves_the_step_and_ends_by_that_signal(event, step, saved):
    settings = {"gradient_accumulation_steps": 2}
    job = lambda: trained(model=with_dropout(), callbacks=[at(event, step, sender())], **RARELY, **settings)  # noqa: E731
    assert forked(job) == KILLED
    status, message = ending()
    assert (status, saved_steps()) == ("interrupted", saved)
    if saved:
        assert f"checkpoint-{saved[0]}" in message
        assert "bit-identical" not in message
        assert_resumes_exactly(model=with_dropout, **settings)


@pytest.mark.parametrize("kind", kit.KINDS)
def test_ctrl_c_saves_the_step_and_raises(kind):
    callbacks = [at("step_begin", 5, sender(signal.SIGINT))]
    assert forked(lambda: trained(kind, callbacks=callbacks, **RARELY)) == KEYBOARD_INTERRUPT
    assert (ending()[0], saved_steps()) == ("interrupted", [5])
    assert_resumes_exactly(kind)


@pytest.mark.parametrize("delay", [0.0, 0.007, 0.019, 0.043])
def test_a_signal_from_outside(delay):
    settings = RARELY | {"max_steps": 60, "save_steps": 7}
    wait_for_it = at("step_end", 50, lambda: time.sleep(3))
    process = started(lambda: trained(callbacks=[at("step_end", 2, Path("go").touch), wait_for_it], **settings))
    while process.is_alive() and not Path("go").exists():
        time.sleep(0.001)
    time.sleep(delay)
    process.terminate()
    process.join(60)
    assert process.exitcode == KILLED and f"checkpoint-{saved_steps()[-1]}" in ending()[1]
    assert_resumes_exactly(**settings)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_dataloaders_workers_are_signalled_too(number):
    def everyone():
        os.killpg(0, number)
        time.sleep(0.3)

    settings = {"dataloader_num_workers": 2, "gradient_accumulation_steps": 2}
    code = forked(lambda: trained(callbacks=[at("step_begin", 1, everyone)], **RARELY, **settings))
    assert (code, saved_steps()) == (KILLED if number == signal.SIGTERM else KEYBOARD_INTERRUPT, [1])
    assert_resumes_exactly(**settings)


def test_workers_that_die_of_the_signal_do_not_spoil_the_save():
    def everyone():
        sender()()
        for worker in multiprocessing.active_children():
            worker.kill()
        time.sleep(0.3)

    code = forked(lambda: trained(callbacks=[at("step_begin", 2, everyone)], dataloader_num_workers=2, **RARELY))
    assert (code, ending()[0], saved_steps()) == (KILLED, "interrupted", [2])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_does_not_wait_for_batches_from_workers_that_it_has_killed(number):
    def collate(rows):
        if Path("slow").exists():
            Path("slow").unlink()
            os.killpg(0, number)
        return transformers.default_data_collator(rows)

    settings = {"dataloader_num_workers": 1, "dataloader_prefetch_factor": 1, "init": {"data_collator": collate}}
    settings |= {"data": kit.dataset("Trainer", 64)}
    code = forked(lambda: trained(callbacks=[at("step_end", 2, Path("slow").touch)], **RARELY, **settings))
    assert (code, ending()[0]) == (KILLED if number == signal.SIGTERM else KEYBOARD_INTERRUPT, "interrupted")
    assert saved_steps() == [report()["last_step"]]


def test_a_second_ctrl_c_ends_the_run_at_once():
    def twice():
        for _ in range(2):
            sender(signal.SIGINT)()
            time.sleep(1.1)
        Path("went on").touch()

    assert forked(lambda: trained(callbacks=[at("step_begin", 3, twice)], **RARELY)) == KEYBOARD_INTERRUPT
    assert not Path("went on").exists() and saved_steps() == [] and "a second Ctrl-C" in ending()[1]


ECHOES = {
    "accelerate after Ctrl-C": (signal.SIGINT, 0.3, signal.SIGTERM, {}, KILLED),
    "a slow launcher": (signal.SIGTERM, 1.1, signal.SIGTERM, {}, KILLED),
    "a wrapper such as timeout": (signal.SIGINT, 0.01, signal.SIGINT, {}, KEYBOARD_INTERRUPT),
    "a slow torchrun": (signal.SIGINT, 1.1, signal.SIGINT, {"TORCHELASTIC_RUN_ID": "x"}, KEYBOARD_INTERRUPT),
}


@pytest.mark.parametrize(("first", "delay", "echo", "environment", "code"), ECHOES.values(), ids=ECHOES)
def test_an_echo_is_no_second_signal(first, delay, echo, environment, code):
    def job():
        os.environ.update(environment)
        trained(callbacks=[at("step_begin", 3, lambda: (sender(first)(), time.sleep(delay), sender(echo)()))], **RARELY)

    assert (forked(job), saved_steps()) == (code, [3])
    assert first.name in ending()[1]


@pytest.mark.parametrize(
    ("handler", "code", "saved"), [(signal.SIG_DFL, -signal.SIGHUP, [3]), (signal.SIG_IGN, 0, [12])]
)
def test_sighup_is_rescued_unless_it_is_ignored(handler, code, saved):
    def job():
        signal.signal(signal.SIGHUP, handler)
        trained(callbacks=[at("step_begin", 3, sender(signal.SIGHUP))], **RARELY)

    assert (forked(job), saved_steps()) == (code, saved)


def test_a_rescue_needs_no_console():
    """As when Ctrl-C has also ended the `tee` that the run writes to."""

    def break_pipe():
        read_end, write_end = os.pipe()
        os.close(read_end)
        sys.stdout = sys.stderr = open(write_end, "w", buffering=1)  # noqa: SIM115
        sender()()

    def job():
        trainer = kit.make(**RARELY, init={"callbacks": [at("step_begin", 3, break_pipe)]})
        trainer.model.register_state_dict_pre_hook(lambda *_: print("saving"))
        trainer.train()

    assert (forked(job), saved_steps(), ending()[0]) == (KILLED, [3], "interrupted")


def test_a_signal_before_the_first_step_is_stocks():
    assert forked(lambda: trained(callbacks=[at("train_begin", 0, sender())], **RARELY)) == KILLED
    assert (report()["status"], saved_steps()) == ("killed", [])


def children_of(stock, **settings):
    """How the processes end that a step starts and signals at once, and the state that they begin with."""
    ends = []

    def start_and_end(**_):
        for number in (signal.SIGTERM, signal.SIGHUP):
            if not (pid := os.fork()):
                time.sleep(5)
                os._exit(0)
            os.kill(pid, number)
            ends.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            ends.append(pool.apply(signal_state))

    trained(stock=stock, callbacks=[On(step_end=start_and_end)], **RARELY | settings)
    return ends


def signal_state():
    handlers = [repr(signal.getsignal(each)) for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)]
    return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1)


@pytest.mark.parametrize("strategy", ["no", "steps"])
def test_children_get_signals_as_under_stock_and_pass_none_to_their_parent(strategy):
    def job():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        assert children_of(False, save_strategy=strategy) == children_of(True, save_strategy=strategy)

    assert forked(job) == 0


def test_a_dataloaders_worker_can_end_its_own_subprocess():
    def collate(rows):
        with subprocess.Popen(["sleep", "5"]) as child:
            child.terminate()
        assert child.returncode == KILLED
        return transformers.default_data_collator(rows)

    assert forked(lambda: trained(init={"data_collator": collate}, dataloader_num_workers=1, **RARELY)) == 0


@pytest.mark.parametrize("installed_at", [("train_begin", 0), ("step_begin", 1)], ids=["at the start", "later"])
@pytest.mark.parametrize("stops_itself", [True, False])
def test_a_handler_that_passes_the_signal_on_ends_the_run_as_under_stock(installed_at, stops_itself):
    def job(stock):
        heard = []

        def install():
            def own(number, frame):
                heard.append(number)
                if callable(before):
                    before(number, frame)
                elif not stops_itself:
                    signal.signal(number, before)
                    signal.raise_signal(number)

            before = signal.signal(signal.SIGTERM, own)

        def stop(control, **_):
            control.should_training_stop |= stops_itself and bool(heard)

        callbacks = [at(*installed_at, install), at("step_begin", 3, sender()), On(step_end=stop)]
        assert trained(stock=stock, callbacks=callbacks, **RARELY).state.global_step == 4

    assert forked(lambda: job(False)) == forked(lambda: job(True)) == (0 if stops_itself else KILLED)


def test_a_signal_during_an_evaluation_saves_before_it_ends():
    def job():
        settings = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}
        trainer = kit.make(init={"eval_dataset": kit.dataset("Trainer", 8, 1)}, **RARELY, **settings)
        trainer.add_callback(at("prediction_step", 3, sender()))
        trainer.add_callback(On(evaluate=lambda **_: sender(signal.SIGKILL)()))
        trainer.train()

    assert (forked(job), saved_steps()) == (KILLED, [3])
    assert_resumes_exactly()


def test_a_signal_during_a_save_lets_it_finish():
    def job():
        trainer = kit.make(**RARELY | {"save_steps": 5})
        trainer.model.register_state_dict_pre_hook(lambda *_: trainer.state.global_step == 5 and once.pop()())
        trainer.train()

    once = [*[lambda: None] * 50, sender()]
    assert (forked(job), saved_steps()) == (KILLED, [5])
    assert_resumes_exactly(save_steps=5)


@pytest.mark.parametrize(
    ("settings", "reason"), [({"guard": {"rescue": False}}, "rescue is off"), ({"save_strategy": "no"}, '"no"')]
)
def test_without_a_rescue_the_run_ends_at_once_and_says_so(settings, reason):
    callbacks = [at("step_begin", 3, sender()), at("step_end", 4, Path("went on").touch)]
    assert forked(lambda: trained(callbacks=callbacks, **RARELY | settings)) == KILLED
    assert saved_steps() == [] and not Path("went on").exists() and reason in ending()[1]


def test_weights_that_are_not_finite_are_not_rescued():
    callbacks = [break_weights_at(5), at("step_end", 5, sender())]
    assert forked(lambda: trained(callbacks=callbacks, **RARELY | {"save_steps": 2, "save_total_limit": 1})) == KILLED
    assert saved_steps()[-1] == 4 and "not finite" in ending()[1]


@pytest.mark.parametrize("exits", [False, True])
def test_a_scripts_own_handler_does_its_job(exits):
    def job():
        def own(*_):
            trainer.control.should_training_stop = True
            if exits:
                raise SystemExit(7)

        signal.signal(signal.SIGTERM, own)
        trainer = kit.make(**RARELY)
        trainer.add_callback(at("step_end", 3, sender()))
        trainer.train()
        assert signal.getsignal(signal.SIGTERM) is own and trainer.state.global_step == 3

    assert forked(job) == 7 * exits
    assert ending()[0] == "interrupted"


@pytest.mark.skipif(not TRANSFORMERS_5, reason="needs enable_jit_checkpoint")
def test_jit_checkpoints_do_their_job():
    def signal_and_wait():
        sender()()
        time.sleep(3.5)  # upstream waits for 3 s before it acts

    callbacks = [at("step_end", 3, signal_and_wait)]
    assert forked(lambda: trained(callbacks=callbacks, enable_jit_checkpoint=True, **RARELY)) == 0
    assert len(saved_steps()) == 1 and ending()[0] == "interrupted"


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("GRPOTrainer", {"num_iterations": 2}, "middle of a rollout"),
        ("Trainer", {"save_only_model": True}, "save_only_model"),
    ],
)
def test_a_rescue_that_cannot_be_exact_says_so(kind, settings, reason):
    assert forked(lambda: trained(kind, callbacks=[at("step_end", 3, sender())], **RARELY, **settings)) == KILLED
    assert saved_steps() == [3] and reason in ending()[1].partition("not be bit-identical")[2]
    assert kit.incidents(trained(kind, resume=True, **RARELY, **settings), "resume_incomplete")


def test_a_signal_after_the_last_step_still_ends_the_process():
    assert forked(lambda: trained(callbacks=[at("train_end", 12, sender())], **RARELY)) == KILLED
    assert saved_steps() == [12]


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_leaves_no_thread_and_no_handler_behind(fails):
    def seen():
        handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)]
        return handlers, [each for each in threading.enumerate() if "tqdm" not in type(each).__module__]

    def job():
        trainer, before, during = kit.make(**RARELY), seen(), []
        trainer.add_callback(at("step_end", 2, lambda: during.append(seen()) or 1 / (not fails)))
        try:
            trainer.train()
        except ZeroDivisionError:
            assert fails
        assert seen() == before != during[0]

    assert forked(job) == 0


def test_a_trainer_in_another_thread_trains_and_takes_no_signal():
    done = []
    thread = threading.Thread(target=lambda: done.append(trained(**RARELY).state.global_step))
    thread.start()
    thread.join()
    assert (done, report()["status"]) == ([12], "finished")
