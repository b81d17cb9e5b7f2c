"""How far a model's predictions are from an original's, as llama-perplexity's --kl-divergence measures it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.model import Model
from lanewise.engine.scheduling.scoring import Readout

_NEGLIGIBLE = -16.0  # llama-perplexity leaves out the tokens to which the original gives a lower log probability


class Divergence:
    """The KL divergence of a model from its original, in nats, over all the positions that have been added."""

    def __init__(self) -> None:
        self._divergences: list[float] = []
        self._agreements = 0

    def add(self, original_logits: NDArray[np.float32], logits: NDArray[np.float32]) -> None:
        """Both are `[tokens, vocabulary]`, and neither is changed."""
        if logits.ndim != 2 or logits.shape != original_logits.shape:
            raise ValueError(f"logits must both be [tokens, vocabulary], not {original_logits.shape}, {logits.shape}")
        with np.errstate(all="ignore"):  # by rows, whose temporaries stay in cache
            divergences = list(map(_divergence, original_logits, logits, strict=True))
        if not np.isfinite(divergences).all():
            raise ValueError("the KL divergence is not finite: a model's logits are not finite, or are vast")
        self._divergences += divergences
        self._agreements += int(np.count_nonzero(original_logits.argmax(axis=1) == logits.argmax(axis=1)))

    @property
    def tokens(self) -> int:
        return len(self._divergences)

    @property
    def mean(self) -> float:
        return float(self._measured().mean())

    @property
    def standard_error(self) -> float:
        return standard_error(self._measured())

    def percentile(self, percent: float) -> float:
        """50 gives the median, and 100 the maximum."""
        return float(np.percentile(self._measured(), percent))

    @property
    def top_agreement(self) -> float:
        """The fraction of positions at which both have the same likeliest token."""
        return self._agreements / len(self._measured())

    def _measured(self) -> NDArray[np.float64]:
        if not self._divergences:
            raise ValueError("no logits have been added, so there is no divergence")
        return np.array(self._divergences)


def standard_error(samples: NDArray[np.float64]) -> float:
    """Of their mean."""
    return float(samples.std() / np.sqrt(max(len(samples) - 1, 1)))


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted: NDArray[np.float32] = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _divergence(original_logits: NDArray[np.float32], logits: NDArray[np.float32]) -> float:
    original = _log_softmax(original_logits)
    counted = np.flatnonzero(~(original <= _NEGLIGIBLE))  # which keeps a NaN
    original = original[counted]
    log_ratios = original - _log_softmax(logits)[counted]
    return float((np.exp(original) * log_ratios).sum())


def log_probabilities_of(tokens: Sequence[int], logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of each token, by its own row of the logits."""
    with np.errstate(all="ignore"):
        return np.array([_log_softmax(row)[token] for token, row in zip(tokens, logits, strict=True)], np.float32)


def logits_for(model: Model, tokens: Sequence[int], first: int) -> NDArray[np.float32]:
    """The logits that predict each of `tokens[first:]`. No others are computed."""
    if not 1 <= first <= len(tokens):
        raise ValueError(f"first must be from 1 to {len(tokens):,}, not {first}")
    fed = model.prompt_tokens(list(tokens), finished=True)[:-1]
    return model._run(Readout(fed, model._graph.require_logits(), first - 1))


def check_same_vocabulary(model: Model, original: Model) -> None:
    refusal = f"{model.source} and {original.source} cannot be compared, since their vocabularies differ"
    if model.vocabulary != original.vocabulary:
        raise ValueError(f"{refusal}: they have {model.vocabulary:,} and {original.vocabulary:,} tokens")
    for token in range(min(model.tokenizer.size, original.tokenizer.size)):
        piece, original_piece = model.tokenizer.piece(token), original.tokenizer.piece(token)
        if piece and original_piece and piece != original_piece:  # a GGUF file names padding, and a folder does not
            raise ValueError(f"{refusal}: token {token} is {piece!r:.60} and {original_piece!r:.60}")
