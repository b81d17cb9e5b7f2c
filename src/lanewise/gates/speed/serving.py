"""Times a server under many conversations at once."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from typing import NamedTuple

from lanewise.gates.peers.servers import Server, Turn
from lanewise.text import Tokenizer


class Load(NamedTuple):
    """Its lengths are in tokens."""

    conversations: int
    turns: int
    system: int  # which they all share
    question: int
    answer: int


LOADS = {
    "8 conversations of 3 turns": Load(8, 3, system=600, question=40, answer=48),
    "16 unrelated requests": Load(16, 1, system=0, question=40, answer=48),
}


class Timing(NamedTuple):
    seconds: float
    first_token_seconds: float  # the median
    cached_share: float  # of the prompts' tokens


class Script:
    """What the users say: passages of Python's reference manual."""

    def __init__(self, tokenizer: Tokenizer, load: Load, seed: int) -> None:
        self._tokenizer, self._load, self._random = tokenizer, load, random.Random(seed)
        self._words = " ".join(topics.values()).split()
        self._opening = [{"role": "system", "content": self._passage(load.system)}] if load.system else []
        self._questions = [[self._passage(load.question) for _ in range(load.turns)] for _ in range(load.conversations)]

    def _passage(self, length: int) -> str:
        start = self._random.randrange(len(self._words) - length)
        text = " ".join(self._words[start : start + length])
        return self._tokenizer.decode(self._tokenizer.encode(text, bos=False, eos=False, most=length))

    def time(self, server: Server) -> Timing:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(self._questions)) as users:
            turns = [turn for each in users.map(partial(self._converse, server), self._questions) for turn in each]
        seconds = time.perf_counter() - start
        if short := [turn.usage for turn in turns if turn.usage["completion_tokens"] != self._load.answer]:
            raise ValueError(f"a reply was not of {self._load.answer} tokens: {short[0]}")
        cached = sum(turn.usage["prompt_tokens_details"]["cached_tokens"] for turn in turns)
        share = cached / sum(turn.usage["prompt_tokens"] for turn in turns)
        return Timing(seconds, median(turn.first_token_seconds for turn in turns), share)

    def _converse(self, server: Server, questions: Sequence[str]) -> list[Turn]:
        """No reply may end early, so both sides have as much to do."""
        messages, turns = list(self._opening), list[Turn]()
        endless = dict.fromkeys(self._tokenizer.stops, -100)
        for question in questions:
            messages.append({"role": "user", "content": question})
            turns.append(
                server.chat(messages=messages, max_tokens=self._load.answer, temperature=0, logit_bias=endless)
            )
            messages.append({"role": "assistant", "content": turns[-1].text})
        return turns
