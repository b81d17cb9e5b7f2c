"""Loads, runs and drops models over and over: `python benchmarks/soak.py MINUTES MODEL...`.

About once a minute it prints what the process holds, which should stay flat. It needs Linux.
"""

import itertools
import pickle
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import lanewise as lw


def use(source, rng):
    model = lw.load(source, threads=rng.randint(1, 3), layout=rng.choice(["compact", "expanded", "mapped"]))
    prompts = [[rng.randrange(model.vocabulary) for _ in range(rng.randint(1, 90))] for _ in range(3)]
    model.tokenize(" ".join(rng.randbytes(4).hex() for _ in range(500)))
    model.log_probabilities(prompts[0])
    model.generate_many(prompts, max_tokens=8, temperature=rng.random(), draft=rng.choice([None, "lookup"]))
    next(model.chat([{"role": "user", "content": "Hello"}], max_tokens=50, ignore_eos=True), None)  # left unfinished
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(lambda prompt: model.generate(prompt, max_tokens=4).text, prompts))
    if model.nbytes < 1 << 24:
        pickle.loads(pickle.dumps(model))


def main(minutes, sources):
    process, rng, start, reported = psutil.Process(), random.Random(0), time.monotonic(), -1
    print("minute  rounds  resident MB  virtual MB  threads  files  mappings")
    for rounds in itertools.count(1):
        for source in sources:
            use(source, rng)
        if (minute := int(time.monotonic() - start) // 60) > reported:
            memory, mappings, reported = process.memory_info(), Path("/proc/self/maps").read_text().count("\n"), minute
            print(
                f"{minute:6}{rounds:8}{memory.rss / 1e6:13.1f}{memory.vms / 1e6:12.1f}"
                f"{process.num_threads():9}{process.num_fds():7}{mappings:10}",
                flush=True,
            )
        if minute >= minutes:
            return


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
