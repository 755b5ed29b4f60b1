"""What a machine does to a run: signals, and memory that runs out."""

import multiprocessing
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import torch

from kit.faults import On

KEYBOARD_INTERRUPT = 130
RARELY = {"save_strategy": "steps", "save_steps": 500, "max_steps": 12}


def started(job):
    """Runs `job()` in a forked process that leads a group of its own, as a scheduler's job does."""

    def main():
        os.setpgrp()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        try:
            job()
        except KeyboardInterrupt:
            sys.exit(KEYBOARD_INTERRUPT)
        except Exception:
            traceback.print_exc()
            sys.exit(1)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


def forked(job, time_out=90):
    """The exit code of `job()`, negative for a signal."""
    process = started(job)
    process.join(time_out)
    process.kill()
    process.join()
    return process.exitcode


def at(event, step, action):
    """A callback that acts once, at the first such event after `step` steps."""
    waiting = [action]
    return On(**{event: lambda state, **_: state.global_step == step and waiting and waiting.pop()()})


def sender(number=signal.SIGTERM):
    return lambda: os.kill(os.getpid(), number)


def saved_steps(folder="out"):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


def small_device(model, tokens, phase="forward", when=lambda: True):
    """Stands in for a GPU that holds this many tokens. `model.refusals` lists the sizes that did not fit."""
    model.refusals = []

    def refuse(size):
        if size > tokens and when():
            model.refusals.append(size)
            raise torch.OutOfMemoryError("CUDA out of memory. This is a stand-in.")

    def after_embedding(_, args, output):
        if phase == "forward":
            refuse(args[0].numel())
        elif output.requires_grad:  # by then the later layers have their gradients
            output.register_hook(lambda _: refuse(args[0].numel()))

    (model.get_encoder() if model.config.is_encoder_decoder else model).get_input_embeddings().register_forward_hook(
        after_embedding
    )
    return model


def ends_once(step, number=signal.SIGTERM, event="step_begin"):
    """A callback that sends the signal after `step` steps, in the first attempt that gets there."""

    def end():
        if not Path("ended").exists():
            Path("ended").touch()
            sender(number)()

    return at(event, step, end)


def first_step(trainer):
    """Gives a list that gets the step at which the trainer's next run begins."""
    seen = []
    trainer.add_callback(On(train_begin=lambda state, **_: seen.append(state.global_step)))
    return seen


def broken_off(trainer, step, number=signal.SIGTERM, resume=None):
    """Trains a copy of the trainer in another process, which the signal ends after `step` steps."""
    state = random.getstate()

    def job():
        random.setstate(state)  # a fork seeds it anew
        trainer.add_callback(at("step_begin", step, sender(number)))
        trainer.train(resume_from_checkpoint=resume)

    assert forked(job) in (-number, KEYBOARD_INTERRUPT)
