"""What guessing gains, on questions of many kinds. The ways take turns from a cached prompt, and the best round counts.

python benchmarks/guessing.py MODEL [DRAFT]
"""

import inspect
import sys
import textwrap
from collections import Counter
from itertools import product
from math import inf
from pydoc_data.topics import topics

from common import once

import lanewise as lw

TOKENS, ROUNDS = 96, 2
QUESTIONS = {
    "prose": ["Why is the sky blue?", "Write a short story about a lighthouse keeper.", "How do I make pancakes?"],
    "code": ["Write a Python function that merges two sorted lists.", "Write a SQL query for the top five customers."],
    "about a text": [f"{topics['assert']}\n\nExplain this simply."],
    "editing": [f"Rename `text` to `source` here, and change nothing else:\n\n{inspect.getsource(textwrap.indent)}"],
}


def main(source, draft=None):
    model = lw.load(source)
    ways = {"none": None, "lookup": "lookup"} | ({"model": lw.load(draft)} if draft else {})
    totals = Counter()
    for way in ways.values():  # which compiles the kernels, and measures the costs
        _ = model.generate("1 2 3 " * 9, max_tokens=64, ignore_eos=True, draft=way).text
    print("| Questions | Tokens a second |", " | ".join([*ways][1:]), "|")
    for kind, questions in QUESTIONS.items():
        seconds = Counter()
        for question in questions:
            messages = [{"role": "user", "content": question}]
            _ = model.chat(messages, max_tokens=1).text
            best = dict.fromkeys(ways, inf)
            for _, (name, way) in product(range(ROUNDS), ways.items()):
                reply = model.chat(messages, max_tokens=TOKENS, temperature=0, draft=way)
                best[name] = min(best[name], once(lambda: reply.text))
            seconds.update(best)
            seconds["tokens"] += len(reply.tokens)
        report(kind, seconds, ways)
        totals += seconds
    report("all", totals, ways)


def report(title, seconds, ways):
    gains = " | ".join(f"{seconds['none'] / seconds[name]:.2f}x" for name in [*ways][1:])
    print(f"| {title} | {seconds['tokens'] / seconds['none']:.1f} | {gains} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
