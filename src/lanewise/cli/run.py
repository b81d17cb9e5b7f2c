"""`lanewise run`."""

import sys

from lanewise.cli.options import Flag, Loading, Sampling
from lanewise.cli.terminal import decode, print_stream
from lanewise.engine.generation.options import Options
from lanewise.text.prompts import check_framing, frame


def run(
    model: str,
    prompt: str | None = None,
    /,
    *,
    system: str | None = None,
    raw: Flag = False,
    draft: str | None = None,
    sampling: Sampling = Options(),
    loading: Loading = Loading(),
) -> None:
    """Answer a prompt.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M.
        prompt: Without it, standard input is read.
        system: A system message.
        raw: Continue the text, with no chat template. A model that has none always does.
        draft: "lookup", or a smaller model, to guess tokens ahead. It changes the speed, and never the text.
    """
    text = decode(sys.stdin.buffer.read(), "standard input").removesuffix("\n") if prompt is None else prompt
    check_framing(system, raw)
    loaded = loading.load(model)
    whole = frame(text, loaded.tokenizer, system, raw)
    print_stream(loaded.generate(whole, draft=loading.draft(draft), **vars(sampling)))
