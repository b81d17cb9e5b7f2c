"""`lanewise chat`."""

import sys
from contextlib import suppress

from lanewise.cli.options import Loading, Sampling
from lanewise.cli.terminal import print_stream, printable
from lanewise.engine.generation.options import Options
from lanewise.text.prompts import opening


def chat(
    model: str,
    /,
    *,
    system: str | None = None,
    draft: str | None = None,
    sampling: Sampling = Options(),
    loading: Loading = Loading(),
) -> None:
    """Hold a conversation, a line to a turn. Ctrl-C cuts an answer short, /clear starts again, and Ctrl-D ends it.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M.
        system: A system message.
        draft: "lookup", or a smaller model, to guess tokens ahead. It changes the speed, and never the text.
    """
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` line editing)

    loaded, guesser, messages = loading.load(model), loading.draft(draft), opening(system)
    loaded.tokenize_chat([*messages, {"role": "user", "content": ""}])  # refuses a model with no template now
    with suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
            if line == "/clear":
                messages = opening(system)
            elif line:
                asked, pieces = [*messages, {"role": "user", "content": line}], list[str]()
                try:
                    print_stream(loaded.chat(asked, draft=guesser, **vars(sampling)), pieces)
                except KeyboardInterrupt:
                    pass
                except ValueError as error:  # such as a full context; the conversation so far is kept
                    print(f"lanewise: {printable(str(error))}. /clear starts again.", file=sys.stderr)
                    continue
                messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
