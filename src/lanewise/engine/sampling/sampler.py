"""A request's options, as the sampling kernel reads them. It does no arithmetic on floats, so no rounding matters."""

from hashlib import blake2b

import numpy as np

from lanewise.engine.sampling.options import Options
from lanewise.kernels.sampling import RANDOM_BITS
from lanewise.kernels.sampling.settings import Settings
from lanewise.runtime import address, as_words


def _bits(number: float | None) -> int:
    assert number is not None
    return int(np.float64(number).view(np.int64))


class Sampler:
    """`settings` is the address for a `Draw`, and is valid for as long as the sampler lives."""

    def __init__(self, options: Options, vocabulary: int, prompt_length: int) -> None:
        """The options have the model's defaults, and a seed."""
        assert options.seed is not None and options.top_k is not None
        self._is_greedy, self._seed = options.temperature == 0 or options.top_k == 1, options.seed
        # A draft model's vocabulary may be the shorter.
        biases = {token: bias for token, bias in (options.logit_bias or {}).items() if token < vocabulary}
        self._biased_ids = np.array(list(biases), np.int64)
        self._bias_amounts = np.array(list(biases.values()), np.float64)
        penalizes = options.repetition_penalty != 1 or options.presence_penalty != 0 or options.frequency_penalty != 0
        words = Settings.words(
            temperature=_bits(0 if self._is_greedy else options.temperature),
            top_k=options.top_k if options.top_k < vocabulary else 0,
            top_p=_bits(options.top_p),
            min_p=_bits(options.min_p),
            adjusts=int(penalizes or bool(biases)),
            biases=len(biases),
            biased_ids=address(self._biased_ids),
            bias_amounts=address(self._bias_amounts),
            repetition_penalty=_bits(options.repetition_penalty),
            presence_penalty=_bits(options.presence_penalty),
            frequency_penalty=_bits(options.frequency_penalty),
            prompt_length=prompt_length,
        )
        self._words = as_words(words)
        self.settings = address(self._words)

    def random_bits(self, position: int) -> int:
        """For the token that has this many before it."""
        if self._is_greedy:
            return 0
        digest = blake2b(f"{self._seed:x} {position}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 64 - RANDOM_BITS
