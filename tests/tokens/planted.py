"""Records with a unique word in every field and message, and where each word must end up."""

import json
import random
import re
from typing import NamedTuple

import numpy as np

from trainwright.tokens.example import IGNORE
from trainwright.train.batches.splits import Splits
from trainwright.train.plan.description import left_out

WORD = re.compile(r"w\d{7}w")
TRAINED, CONTEXT, UNUSED = "trained", "context", "unused"


class Planted(NamedTuple):
    fate: str | None
    """TRAINED or CONTEXT words must arrive as that. UNUSED ones are not trained. None: any."""
    excuse: str | None = None
    """What an entry of `left_out` must say for the word to be missing."""


class Planter:
    """`words` has each word that was planted so far."""

    def __init__(self, seed):
        self.random, self.words = random.Random(seed), {}
        self._base = seed % 100 * 100_000

    def word(self, fate, excuse=None):
        word = f"w{self._base + len(self.words):07}w"
        self.words[word] = Planted(fate, excuse)
        return word

    def text(self, fate, excuse=None):
        noise = self.random.choice(["", " é", ' "so"', "\nmore", " {{ x }}", " 猫"])
        return f"{self.word(fate, excuse)}{noise} {self.word(fate, excuse)}"

    def record(self, layout):
        """One of `LAYOUTS`, with an unused column. All of a flat layout have the same columns."""
        record = getattr(self, f"_{layout}")()
        return {**record, "note": self.word(UNUSED, "column 'note'")}

    def _maybe(self, chance=0.5):
        return self.random.random() < chance

    def _text(self):
        return {"text": self.text(TRAINED)}

    def _pair(self):
        return {"prompt": self.text(CONTEXT), "response": self.text(TRAINED)}

    def _alpaca(self):
        given = {key: self.text(CONTEXT) for key in ("system", "instruction", "input")}
        return {**given, "output": self.text(TRAINED)}

    def _history(self):
        return {**self._alpaca(), "history": [[self.text(CONTEXT), self.text(TRAINED)]]}

    def _rated(self):
        """As KTO's data is."""
        label = self._maybe(0.7)
        fates = [(CONTEXT,), (TRAINED,)] if label else [(UNUSED, "`label` is false")] * 2
        return {"prompt": self.text(*fates[0]), "completion": self.text(*fates[1]), "label": label}

    def _lists(self):
        prompt = [self._said("user"), self._said("assistant"), self._said("user")]
        return {"prompt": prompt, "completion": [self._answer()]}

    def _tokenized(self):
        """For the `bytes` tokenizer."""
        spans = [
            (self.word(UNUSED, "`attention_mask`"), 0, 0),
            (self.word(CONTEXT), 1, 0),
            (self.word(TRAINED), 1, 1),
            (self.word(UNUSED, "no trained token follows"), 1, 0),
        ]
        return {
            "input_ids": [byte for word, _, _ in spans for byte in word.encode()],
            "attention_mask": [seen for word, seen, _ in spans for _ in word],
            "completion_mask": [trained for word, _, trained in spans for _ in word],
        }

    def _messages(self):
        messages = [self._said("system")] if self._maybe() else []
        tools = [self._tool() for _ in range(self.random.choice([0, 0, 1, 2]))]
        for turn in range(self.random.randint(1, 3)):
            if turn and self._maybe(0.15):
                messages.append(self._said("system"))
            if self._maybe(0.2):
                flag = self.random.choice([{"train": False}, {"training": False}, {"weight": 0}])
                messages += [self._said("user"), {**self._said("assistant"), **flag}]
            messages.append(self._said("user"))
            if self._maybe(0.6 if tools else 0.1):
                messages += self._calls()
            messages.append(self._answer())
        if self._maybe(0.3):
            messages.append({"role": "user", "content": self.text(UNUSED, "no trained answer")})
        return {"messages": messages, **({"tools": tools} if tools else {})}

    def _sharegpt(self):
        turns = [("human", self.text(CONTEXT))]
        if is_calling := self._maybe():
            call = json.dumps(self._function())
            turns += [("function_call", call), ("observation", self.text(CONTEXT))]
        turns.append(("gpt", self.text(TRAINED)))
        return {
            "conversations": [{"from": who, "value": said} for who, said in turns],
            "system": self.text(CONTEXT),
            "tools": json.dumps([self._tool()["function"]] if is_calling else []),
        }

    def _said(self, role):
        message = {"role": role, "content": self.text(CONTEXT)}
        if self._maybe(0.15):
            parts = (message["content"], self.text(CONTEXT))
            message["content"] = [{"type": "text", "text": part} for part in parts]
        if self._maybe(0.15):
            message["name"] = self.word(UNUSED, "key 'name'")
        return message

    def _answer(self):
        answer = {"role": "assistant", "content": self.text(TRAINED)}
        key = self.random.choice([None, None, None, "content", "reasoning_content", "thinking"])
        if key == "content":
            answer[key] = f"<think>\n{self.text(TRAINED)}\n</think>\n\n{answer[key]}"
        elif key:
            answer[key] = self.text(TRAINED)
        return answer

    def _tool(self):
        argument = {"type": "string", "description": self.word(CONTEXT)}
        function = {
            "name": self.word(CONTEXT),
            "description": self.text(CONTEXT),
            "parameters": {"type": "object", "properties": {self.word(CONTEXT): argument}},
        }
        return {"type": "function", "function": function}

    def _function(self):
        return {"name": self.word(TRAINED), "arguments": {self.word(TRAINED): self.text(TRAINED)}}

    def _calls(self):
        calls, results = [], []
        for _ in range(self.random.choice([1, 1, 2])):
            function = self._function()
            if self._maybe():
                function["arguments"] = json.dumps(function["arguments"])
            # An id only ties a result to its call, so a template may have its own.
            call_id = self.word(None, "tool call key 'id'")
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call_id, "content": self.text(CONTEXT)})
        said = self.text(TRAINED) if self._maybe(0.3) else self.random.choice(["", None])
        return [{"role": "assistant", "content": said, "tool_calls": calls}, *results]


FLAT_LAYOUTS = ("pair", "alpaca", "rated")
"""Those that a table can hold. `text` is flat too, and is for pretraining."""
LAYOUTS = (*FLAT_LAYOUTS, "history", "lists", "tokenized", "messages", "sharegpt")


class Outcome(NamedTuple):
    trained: set
    context: set
    """Words that the model reads in training, and is never trained to write."""
    evaluated: set
    left_out: list


def outcome(config, tokenizer):
    """The words of one epoch. A word that the end of a pretraining window cuts is missing."""
    splits = Splits(config, tokenizer)

    def words(mixes):
        parts = (part for mix in mixes for part in mix.parts)
        examples = [each for part in parts for each in part.read(np.arange(len(part)))]
        read = " ".join(tokenizer.decode(each.inputs) for each in examples)
        written = " ".join(tokenizer.decode(e.targets[e.targets != IGNORE]) for e in examples)
        return {*WORD.findall(written)}, {*WORD.findall(read)}

    trained, read = words([splits.train])
    evaluated = set().union(*words(splits.evaluated.values()))
    return Outcome(trained, read - trained, evaluated, list(left_out(config, splits)))


def astray(words, found):
    """Each word that is not where it belongs, with what became of it."""
    account = [f"{entry.what}: {entry.why}" for entry in found.left_out if entry.count]
    wrong = {}
    for word, (fate, excuse) in words.items():
        became = TRAINED if word in found.trained else CONTEXT if word in found.context else None
        if became is None:
            is_right = word in found.evaluated or any(excuse and excuse in e for e in account)
        else:
            is_right = fate in (became, None) or (fate, became) == (UNUSED, CONTEXT)
        if not is_right:
            wrong[word] = f"should be {fate}, and is {became or 'lost'}"
    return wrong
