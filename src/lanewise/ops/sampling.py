"""Records the drawing, or the scoring, of a token for each row of logits."""

from lanewise.compiler import Target
from lanewise.kernels.sampling import Softmax, sample, score, scratch_size
from lanewise.runtime import Count, Input, Recording, Step


def record_sampling(
    recording: Recording, target: Target, vocabulary: int, rows: Count, logits: Input, draws: Input, drawn: Input
) -> None:
    with recording.temporary():
        shared = {"logits": logits, "softmaxes": recording.room(rows * Softmax.size), "drawn": drawn}
        scratch = recording.room(rows * scratch_size(vocabulary))
        call = sample.bind(target, vocabulary, draws=draws, scratch=scratch, **shared)
        recording.add(Step(call, 2 * rows, 32 * vocabulary))
        recording.add(Step(score.bind(target, vocabulary, **shared), rows, 1024))
