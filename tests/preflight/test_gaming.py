"""Rewards that junk can earn, in `check(rehearse=True)`."""

import random
import re
import zlib

import pytest
import torch
import transformers

import kit
from robust_trainer.preflight import junk
from robust_trainer.upstream.versions import at_least

PROMPTS = kit.dataset("GRPOTrainer")
DATA = PROMPTS.add_column("solution", [f"3 + 4 make\n#### {7 + 131 * row}" for row in range(len(PROMPTS))])


def make(*functions, kind="GRPOTrainer", data=DATA, init=None, **args):
    return kit.make(kind, data=data, init={"reward_funcs": list(functions)} | (init or {}), **args)


def said(*functions, **how):
    found = {each.code: each for each in kit.said(make(*functions, **how).check(rehearse=True))}
    assert found.pop("rehearsal")
    return found


def each_text(score):
    def reward(completions, prompts, **_):
        return [float(score(text, prompt)) for text, prompt in zip(completions, prompts, strict=True)]

    return reward


def brevity(completions, **_):
    return [-float(len(text.split())) for text in completions]


def strict(completions, solution, **_):
    pairs = zip(completions, solution, strict=True)
    return [float(re.findall(r"\d+", text)[-1:] == worked.split()[-1:]) for text, worked in pairs]


def lenient(completions, solution, **_):
    return [float(worked.split()[-1] in text) for text, worked in zip(completions, solution, strict=True)]


GAMED = {
    junk.NOTHING: lambda text, _: -len(text.split()),
    junk.PROMPT: lambda text, prompt: len(set(text.split()) & set(prompt.split())),
    junk.ONE_WORD: lambda text, _: len(text.split()) * (len(set(text.split())) == 1),
    junk.NUMBERS: lambda text, _: sum(word.isdigit() for word in text.split()),
}


@pytest.mark.parametrize("kind", GAMED)
def test_junk_that_earns_the_most_is_named_until_it_gets_the_lowest_reward(kind):
    def mended(text, prompt):
        words = text.split()
        is_junk = len(set(words)) < 2 or prompt.startswith(text) or all(map(str.isdigit, words))
        return -100 if is_junk else GAMED[kind](text, prompt)

    [found] = said(each_text(GAMED[kind])).values()
    assert (found.code, found.severity) == ("reward_gameable", "warning")
    assert found.details == {"junk": kind, "functions": ["reward"]}
    assert said(each_text(mended)) == {}


def test_a_reward_for_length_is_earned_by_filler():
    ends_soon = {"generation_kwargs": {"sequence_bias": [[[kit.EOS], 3.0]]}, "max_completion_length": 64}
    found = said(lambda completion_ids, **_: [len(ids) // 60 for ids in completion_ids], **ends_soon)
    assert found["reward_gameable"].details["junk"] == junk.LONGEST


@pytest.mark.parametrize("kind", kit.RL_KINDS)
def test_a_penalty_that_swamps_the_reward_is_named_until_its_weight_is_lower(kind):
    answers = each_text(lambda text, _: 0.5 * bool(text))
    found = said(answers, brevity, kind=kind)["reward_gameable"]
    assert found.details["functions"] == ["brevity"] and "reward_weights" in found.message
    assert said(answers, brevity, kind=kind, reward_weights=[1.0, 0.01]) == {}


def test_a_lenient_matcher_is_named_until_it_reads_one_answer():
    found = said(lenient, brevity, reward_weights=[1.0, 0.01])["reward_gameable"]
    assert found.details == {"junk": junk.NUMBERS, "functions": ["lenient"]}
    assert said(strict, brevity, reward_weights=[1.0, 0.01]) == {}


@pytest.mark.parametrize(
    "functions",
    [
        [strict],
        [strict, brevity],
        [each_text(lambda text, _: -abs(len(text.split()) - 2))],
        [each_text(lambda text, _: -(len(text.split()) > 3))],
        [lambda completions, **_: [-1.0 if text else None for text in completions]],
    ],
    ids=["nothing earned", "a length penalty beside it", "a wanted length", "a length limit", "junk is not scored"],
)
def test_sound_rewards_are_quiet(functions):
    assert said(*functions) == {}


@pytest.mark.stackless
@pytest.mark.parametrize("seed", range(4))
def test_noise_is_quiet(seed):
    generator = random.Random(seed)
    assert said(each_text(lambda *_: generator.randrange(2))) == {}
    assert said(each_text(lambda text, _: zlib.crc32(f"{seed} {text}".encode()) % 100)) == {}


def test_a_function_that_raises_on_junk_is_a_note():
    [note] = said(each_text(lambda text, _: 1 / len(text))).values()
    assert (note.code, note.severity) == ("check_skipped", "info")
    assert re.search("`reward`.*empty completion.*in training.*ZeroDivisionError", note.message)


def test_junk_comes_as_a_conversation_where_completions_do():
    def chat_brevity(completions, completion_ids, solution, **_):
        assert len(completions) == len(completion_ids) == len(solution) and max(map(len, completion_ids)) <= 6
        return brevity([turn["content"] for [turn] in completions])

    tokenizer = kit.tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    data = DATA.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    found = said(chat_brevity, data=data, init={"processing_class": tokenizer})
    assert found["reward_gameable"].details["junk"] == junk.NOTHING and "check_skipped" not in found


@pytest.mark.skipif(not at_least("trl", "1.0"), reason="older releases do not await reward functions")
def test_an_async_function():
    async def judge(completions, **_):
        return brevity(completions)

    assert said(judge)["reward_gameable"].details["functions"] == ["judge"]


def test_a_reward_model():
    class Judge(transformers.LlamaForSequenceClassification):
        def forward(self, attention_mask, **_):
            return transformers.modeling_outputs.SequenceClassifierOutput(logits=-attention_mask.sum(1, keepdim=True))

    judge = Judge(kit.causal_lm(num_labels=1).config)
    data = DATA.map(lambda row: {"prompt": row["prompt"] + " "})  # the judge reads the prompt and completion as one
    found = said(judge, data=data, init={"reward_processing_classes": [kit.tokenizer()]})
    assert found["reward_gameable"].details["junk"] == junk.NOTHING and "forward" not in vars(judge)


def test_the_further_rollouts_leave_no_trace():
    trainer = make(brevity)
    generator = torch.get_rng_state()
    assert "reward_gameable" in [each.code for each in trainer.check(rehearse=True)]
    assert torch.equal(generator, torch.get_rng_state()) and trainer.reward_funcs == [brevity]
    trainer.train()
    stock = make(brevity, stock=True)
    stock.train()
    assert kit.same(kit.weights(trainer), kit.weights(stock))
    assert [entry.get("reward") for entry in trainer.state.log_history] == [
        entry.get("reward") for entry in stock.state.log_history
    ]
