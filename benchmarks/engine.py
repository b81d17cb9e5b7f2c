"""Times what `lanewise bench --end-to-end` leaves out: start-up, memory, batches, sampling and scoring.

python benchmarks/engine.py MODEL.gguf
"""

import inspect
import json.decoder
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from time import perf_counter

from common import once, seconds

import lanewise as lw
from lanewise.compiler.targets import choose_target
from lanewise.gates.speed.limits import read_bandwidth

TOPICS = "rain", "Rome", "chess", "bread", "Mars", "jazz", "taxes", "whales"
PLAIN_DRAWS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "seed": 0}
CODE = inspect.getsource(json.decoder.JSONArray)


def best(call, rounds=3):
    return seconds(call, rounds=rounds)[0]


def start_up(path):
    with tempfile.TemporaryDirectory() as cache:
        for state in "empty", "full":
            start, command = perf_counter(), [sys.executable, "-m", "lanewise", "run", path, "Hello", "--max-tokens=8"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"LANEWISE_CACHE": cache}) as run:
                run.stdout.read(1)
                first = perf_counter() - start
                run.stdout.read()
                peak = os.wait4(run.pid, 0)[2].ru_maxrss * 1024
            print(f"first token, kernel cache {state}: {first:.2f} s; peak memory {peak / 1e6:,.0f} MB")


def ask(text):
    return [{"role": "user", "content": text}]


def generating(model):
    prompts, endless = (
        [f"An essay on {topic}." for topic in TOPICS],
        {"temperature": 0, "ignore_eos": True, "draft": None},
    )

    def rate(prompt, tokens, **options):
        """The prompt is cached by the first call."""
        return tokens / best(lambda: list(model.generate(prompt, max_tokens=tokens, **endless | options)), 2)

    one = rate(prompts[0], 64)
    eight = 8 * 64 / best(partial(model.generate_many, prompts, max_tokens=64, **endless), 2)
    print(f"one sequence: {one:.1f} tokens/s; eight: {eight:.1f} ({eight / one:.2f}x)")
    for options in {}, {"top_k": 40}, {"top_p": 0.95}, {"min_p": 0.05, "repetition_penalty": 1.1}:
        print(f"temperature 1, {options}: {rate(prompts[0], 64, **PLAIN_DRAWS | options):.1f} tokens/s")


def reading(model):
    text, numbers = CODE * 200, count(20)
    print(f"tokenize: {len(text) / best(partial(model.tokenize, text)) / 1e6:.1f} MB/s")
    tokens = model.tokenize(text)
    print(f"detokenize: {len(tokens) / best(partial(model.detokenize, tokens)) / 1e6:.1f} M tokens/s")
    for call in model.logits, model.log_probabilities, model.hidden_states:  # none finds a prefix of use
        print(f"{call.__name__}: {256 / best(partial(call, tokens[:256]), 1):.0f} tokens/s")
    history = [*ask(CODE), {"role": "assistant", "content": "It parses an array."}]
    turn = best(lambda: model.chat([*history, *ask(f"{next(numbers)}" + " why" * 20)], max_tokens=1).text)
    print(f"first token of a chat turn of about 30 tokens: {turn * 1e3:.0f} ms")


def batch_job(model):
    """Beside `generate_many`, which neither loads the model nor fingerprints it."""
    prompts = [CODE[20 * index :][: 20 + 37 * index % 200] for index in range(32)]
    options = "--max-tokens=16", "--temperature=0"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "prompts")).write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
        command = "batch", model.source, path, "-o", Path(folder, "answers"), "--raw", *options
        job = once(partial(subprocess.run, [sys.executable, "-m", "lanewise", *command], check=True))
    bare = once(partial(model.generate_many, prompts, max_tokens=16, temperature=0))
    print(f"lanewise batch on 32 prompts: {job:.1f} s; generate_many: {bare:.1f} s")


if __name__ == "__main__":
    start_up(sys.argv[1])
    model = lw.load(sys.argv[1])
    bandwidth = read_bandwidth(choose_target(), 1 << 30, 3, model.threads)
    print(f"{model}; {model.threads} threads read {bandwidth / 1e9:.1f} GB/s from RAM")
    batch_job(model)
    generating(model)
    reading(model)
