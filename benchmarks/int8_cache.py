"""Generating in a long context with each type of cache. They take turns.

python benchmarks/int8_cache.py MODEL [CONTEXT]
"""

import sys
from functools import partial
from statistics import median

import numpy as np
from common import once

import lanewise as lw

GENERATED, ROUNDS = 16, 9


def main(source, context=8192):
    models = {cache: lw.load(source, cache=cache, context=int(context)) for cache in ("F16", "Q8_0")}
    prompt = np.random.default_rng(0).integers(models["F16"].vocabulary, size=int(context) - GENERATED).tolist()

    def generate(cache, count):
        return once(partial(list, models[cache].generate(prompt, max_tokens=count, ignore_eos=True, draft=None)))

    for cache in models:
        print(f"{cache}: a prompt at {len(prompt) / generate(cache, 1):.1f} tokens a second", flush=True)
    rounds = [{cache: GENERATED / generate(cache, GENERATED) for cache in models} for _ in range(ROUNDS)]
    for cache in models:
        print(f"{cache}: then generating {median(each[cache] for each in rounds):.1f} a second")
    print(f"Q8_0 over F16: {median(each['Q8_0'] / each['F16'] for each in rounds):.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
