"""What a block for multi-token prediction gains, if a given share of its guesses are right.

python benchmarks/prediction.py MODEL [SHARE]

The block does all its work, and then each guess is replaced: by the right token with that chance, and else a wrong one.
So the model's weights may be random.
"""

import random
import sys
from statistics import median
from unittest.mock import patch

from common import once

import lanewise as lw
from lanewise.engine.scheduling.guessing.drawn import DrawnDraft

TOKENS, ROUNDS = 96, 5
# Random weights repeat themselves, which would give guesses for free. These draws keep to the common tokens.
DRAWN = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 1, "logit_bias": dict.fromkeys(range(2000), 20)}


def main(source, share=0.75):
    model, rng, prompt = lw.load(source), random.Random(0), list(range(100, 164))
    text, gains, take = [], [], DrawnDraft.take

    def replaced(draft, token, log_probability):
        right = text[draft._position + len(draft.guesses)]
        return take(draft, right + (rng.random() >= float(share)), -0.4)

    for seed in range(ROUNDS + 1):  # the first compiles kernels, and measures the costs
        _ = model.generate(prompt, max_tokens=1).text
        plain = model.generate(prompt, seed=seed, draft=None, **DRAWN)
        seconds = once(lambda: plain.text)
        text[:] = prompt + plain.tokens
        _ = model.generate(prompt, max_tokens=1).text
        with patch.object(DrawnDraft, "take", replaced):
            guessing, passes = model.generate(prompt, seed=seed, **DRAWN), model.status.passes
            gains.append(seconds / once(lambda: guessing.text))
        assert guessing.tokens == plain.tokens
        each_pass = TOKENS / (model.status.passes - passes)
        print(f"{TOKENS / seconds:.1f} tokens a second; {gains[-1]:.2f}x, at {each_pass:.2f} a pass", flush=True)
    print(f"median: {median(gains[1:]):.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
