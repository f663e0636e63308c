"""Prompts for the model to answer at each evaluation, worded as in training."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

import numpy as np

from trainwright.config.schema import Evaluation
from trainwright.tokens.chat import answer_indices
from trainwright.tokens.encode import Encoder
from trainwright.tokens.layouts import Chat, Message, Pair, Row, Tokenized, alpaca_prompt
from trainwright.train.batches.reader import Part
from trainwright.train.batches.splits import Splits, examples_of


@dataclass(frozen=True)
class Question:
    text: str
    """What the user said, without the template around it."""
    tokens: tuple[int, ...]
    stop: tuple[int, ...] = ()
    """The tokens that end an answer."""
    expected: str | None = None
    is_open: bool = False
    """A text for a pretrained model to continue, where no one answer is right."""
    context: tuple[tuple[str, str], ...] = ()
    """The role and the text of each message before the user's."""


def choose_questions(splits: Splits, evaluation: Evaluation) -> list[Question]:
    """The first held-out prompts, or training prompts if none is held out, then the config's."""
    if (encoder := splits.encoder) is None:
        return []
    parts = [part for mix in (*splits.evaluated.values(), splits.train) for part in mix.parts]
    first = next(part for part in parts if len(part))
    questions = [_ask(encoder, row) for row in _first_rows(first, evaluation.answers)]
    for prompt in evaluation.prompts:
        if splits.uses_template:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "?"}]
            row: Row = Chat("", messages)
        else:
            is_alpaca = splits.wording() == "alpaca"
            row = Pair("", prompt, "", "", alpaca_prompt(prompt) if is_alpaca else prompt)
        if question := _ask(encoder, row):
            questions.append(replace(question, expected=None))
    return [
        replace(question, stop=splits.stop_tokens, is_open=not splits.finetuning)
        for question in questions
        if question and question.tokens
    ]


def _first_rows(part: Part, count: int) -> list[Row]:
    if not (examples := examples_of(part)) or not count:
        return []
    corpus = examples[0].corpus
    records = np.unique(part.ids if examples[1:] else corpus.records[part.ids])[:count].tolist()
    return [corpus.encoder.styled(row) for row in corpus.pick(records)]


def _ask(encoder: Encoder, row: Row) -> Question | None:
    context: tuple[tuple[str, str], ...] = ()
    match row:
        case Chat(_, messages) if answers := answer_indices(row):
            index = answers[-1]
            prompt, expected = encoder.template.exchange(row, index)
            text, tokens = messages[index - 1]["content"], encoder.tokens(prompt)
            context = tuple(map(_said, messages[: max(0, index - 1)]))
        case Pair():
            text, expected, tokens = row.prompt, row.response, encoder.plain(row.plain_prompt)
            context = (("system", row.system),) if row.system else ()
        case Tokenized([tokens, response, *_]):
            text, expected = encoder.tokenizer.batch_decode([tokens, response])
        case _:
            return None
    return Question(text, tuple(tokens), expected=expected, context=context)


def _said(message: Message) -> tuple[str, str]:
    calls = json.dumps(calls, default=str) if (calls := message.get("tool_calls")) else ""
    return message["role"], " ".join(filter(None, (message["content"], calls)))
