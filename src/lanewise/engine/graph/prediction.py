"""`Prediction`: the part of a graph that guesses further tokens from the model's own hidden states."""

from typing import NamedTuple

from lanewise.engine.graph.rows import Rows


class Prediction(NamedTuple):
    """It has passes of its own, for a token of each sequence. Hidden states go from one pass to the next in CARRIED."""

    upkeep: list[Rows]  # which the model's passes also run: they fill its cache, and carry out their hidden states
    previous: Rows  # the hidden state before each token, which its own passes are given
    carried_out: Rows  # the next of those
    logits: list[Rows]  # of the first tokens of the vocabulary, which are the commonest, and then of them all
    has_cache: bool  # if not, all its guesses are made at one position, from the model's keys before that
