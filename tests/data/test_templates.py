"""Where plain texts are split into a prompt and an answer."""

import random
import string

import numpy as np
import pytest

from robust_trainer.data.templates import split_at_template

pytestmark = pytest.mark.stackless
STOP = "."


def answers(template, change=lambda number, text: text):
    """The answers that are found in 20 texts with a token for each word, and the words that were put in as answers."""
    rng = random.Random(0)
    fields = [
        {name: f"{name}{rng.random()} {name}{rng.random()}" for name in string.ascii_lowercase} for _ in range(20)
    ]
    texts = [change(number, template.format(**row)).split() for number, row in enumerate(fields)]
    words = sorted({STOP, *(word for text in texts for word in text)})
    found = split_at_template([np.array([words.index(word) for word in text]) for text in texts], words.index(STOP))
    return [" ".join(words[token] for token in each.answer[:2]) for each in found], [row["a"] for row in fields]


@pytest.mark.parametrize(
    "template",
    [
        "Q : {q} A : {a} .",
        "{q} = {a}",
        "Below is a task that you should do ### Task : {q} ### Input : {i} ### Response : {a} .",
        "Question : {q} ? Answer : {a} #### {n} .",
        "Context : {c} Question : {q} ? Answer : {a} .",
        "Q : {q} A : {a} ### This is the end of the text .",
    ],
)
def test_the_answer_follows_the_longest_phrase_between_two_fields(template):
    found, wanted = answers(template)
    assert found == wanted


@pytest.mark.parametrize("template", ["{q} {a} .", "Review : {q} {a} ### End ."])
def test_a_text_with_one_field_is_not_split(template):
    assert answers(template)[0] == []


def test_a_preamble_in_two_wordings_is_no_prompt():
    found, wanted = answers("write a fitting response to it : {q} A : {a} .", lambda n, text: f"Way{n % 2} {text}")
    assert found == wanted


def test_a_few_texts_may_have_been_cut_before_their_answer():
    found, wanted = answers("Q : {q} A : {a} ### End .", lambda n, text: text if n else text.partition(" A ")[0])
    assert found == wanted[1:]
