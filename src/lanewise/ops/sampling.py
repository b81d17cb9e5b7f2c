"""Records the drawing, or the scoring, of a token for each row of logits."""

from lanewise.compiler import Target
from lanewise.kernels.sampling import Softmax, pieces_in, sample, score, scratch_size
from lanewise.runtime import Count, Input, Recording, Step


def record_sampling(
    recording: Recording, target: Target, vocabulary: int, rows: Count, logits: Input, draws: Input, drawn: Input
) -> None:
    pieces = pieces_in(vocabulary)
    with recording.temporary():
        shared = {"logits": logits, "softmaxes": recording.room(rows * (pieces * Softmax.size)), "drawn": drawn}
        scratch = recording.room(rows * scratch_size(vocabulary))
        call = sample.bind(target, vocabulary, draws=draws, scratch=scratch, **shared)
        recording.add(Step(call, rows * (pieces + 1), 32 * vocabulary // pieces))
        recording.add(Step(score.bind(target, vocabulary, **shared), rows, 1024))
