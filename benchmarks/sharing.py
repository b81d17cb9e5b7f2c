"""Measures what requests share: prefixes, passes, and the time between passes.

python benchmarks/sharing.py MODEL.gguf
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from time import perf_counter

from common import once

import lanewise as lw
from lanewise.engine.sampling.options import Options
from lanewise.integrations.batch.job import Job, Task
from lanewise.integrations.batch.lines import open_lines

TEXT = "\n".join(topics.values())
ENDLESS = {"draft": None, "temperature": 0, "ignore_eos": True}
_numbers = count()


def ask(text):
    return {"role": "user", "content": text}


def new_question():
    return [ask(f"{next(_numbers)}: write an essay.")]


def distinct_prefixes(sequences):
    """The least that can be fed for them."""
    tree, nodes = {}, count()
    for sequence in sequences:
        node = tree
        for token in sequence:
            node = node[token] if token in node else node.setdefault(token, {"number": next(nodes)})
    return next(nodes)


def report_feeding(model, name, work):
    """`work` returns the tokens that each of its requests needed to have fed."""
    model._scheduler._start_afresh()
    before, sequences = model._scheduler.tokens_fed, work()
    fed, least = model._scheduler.tokens_fed - before, distinct_prefixes(sequences)
    print(f"{name}: {fed:,} tokens fed, and the least is {least:,}: {(fed - least) / len(sequences):.1f} more for each")


def batch_lines(model):
    system = model.detokenize(model.tokenize(TEXT[:9000])[:900])
    questions = [TEXT[10_000 + 70 * index :][:70] for index in range(100)]
    task = Task(sampling=Options(max_tokens=8, **ENDLESS), system=system)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "prompts")).write_text("".join(json.dumps({"prompt": each}) + "\n" for each in questions))
        with open_lines(path) as lines:
            assert len([*Job("", task, model).answer(lines)]) == 100
    fed = model._scheduler.tokens_fed
    prompts = [model.tokenize_chat([{"role": "system", "content": system}, ask(each)]) for each in questions]
    outcomes = model.generate_each(((prompt, vars(task.sampling)) for prompt in prompts), draft=None)
    sequences = [prompt + outcome.reply.tokens[:-1] for prompt, outcome in zip(prompts, outcomes, strict=True)]
    model._scheduler.tokens_fed = fed  # finding out what the replies were does not count
    return sequences


def two_chats(model):
    chats, sequences = ([], []), []
    for turn in range(10):
        chat = chats[turn % 2]
        chat.append(ask(TEXT[20_000 + 400 * turn :][:400]))
        reply = model.chat(chat, max_tokens=30, temperature=0, draft=None)
        sequences.append(model.tokenize_chat(chat) + reply.tokens[:-1])
        chat.append(reply.message)
    return sequences


def four_choices(model):
    prompt = model.tokenize(TEXT[30_000:32_000])
    sequences = [prompt + model.tokenize(f" {word} is the answer.", bos=False) for word in ("A", "B", "C", "None")]
    for sequence in sequences:
        model.log_probabilities(sequence, len(prompt))
    return [sequence[:-1] for sequence in sequences]


def threads_against_a_batch(model, tokens=64, rounds=9):
    def in_a_batch():
        model.generate_many([new_question() for _ in range(8)], max_tokens=tokens, **ENDLESS)

    def chat(messages):
        return "".join(model.chat(messages, max_tokens=tokens, **ENDLESS))

    with ThreadPoolExecutor(8) as pool:

        def in_threads():
            list(pool.map(chat, [new_question() for _ in range(8)]))

        in_threads(), in_a_batch()
        ratios = [once(in_a_batch) / once(in_threads) for _ in range(rounds)]
    print(f"eight threads over generate_many: {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


def outside_kernels(model, sequences, **options):
    """From the start of one pass's native call to the start of the next, while all are generating."""
    plan, times = model._scheduler.network.plan(model._graph.logits), []
    run = plan._run

    def timed(arguments):
        start = perf_counter()
        run(arguments)
        times.append((start, perf_counter()))

    plan._run, prompts = timed, [[token] for token in range(100, 100 + sequences)]
    generate = partial(model.generate_many, prompts) if sequences > 1 else partial(model.generate, prompts[0])
    list(generate(max_tokens=256, **ENDLESS | options))
    plan._run = run
    whole, inside = times[-1][0] - times[8][0], sum(end - start for start, end in times[8:-1])
    each = (whole - inside) / (len(times) - 9)
    print(f"outside kernels, {sequences} at once, {options}: {1 - inside / whole:.1%} of a pass, {each * 1e6:.0f} us")


if __name__ == "__main__":
    model = lw.load(sys.argv[1])
    print(model)
    for sequences in 1, 16:
        outside_kernels(model, sequences)
        outside_kernels(model, sequences, temperature=0.8, top_p=0.95, top_k=40, seed=0)
    threads_against_a_batch(model)
    for name, work in {"100 batch lines": batch_lines, "two chats": two_chats, "four choices": four_choices}.items():
        report_feeding(model, name, partial(work, model))
