"""`lanewise run`."""

from lanewise.cli.options import USUAL_SAMPLING, Flag, Loading, Sampling, Tools, Variables, template_variables
from lanewise.cli.reading import read_input, read_input_if_piped
from lanewise.cli.terminal import print_json, print_stream
from lanewise.text.prompts import check_framing, frame


def run(
    model: str,
    prompt: str | None = None,
    /,
    *,
    system: str | None = None,
    raw: Flag = False,
    special: Flag = False,
    var: Variables = (),
    stdin: bool | None = None,
    draft: str = "auto",
    sampling: Sampling = USUAL_SAMPLING,
    tools: Tools = Tools(),
    loading: Loading = Loading(),
) -> None:
    """Answer a prompt. With --tools, it prints the reply's message as JSON.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M.
        prompt: Text from a pipe comes before it. Without it, standard input is the prompt.
        system: A system message.
        raw: Continue the text, with no chat template. A model that has none always does.
        special: As --raw, and read the control tokens that the text spells as such.
        stdin: Wait for standard input however long it takes, or leave it unread.
        draft: What guesses tokens ahead: auto, lookup, a smaller model, or none. It never changes the text.
    """
    raw, variables = raw or special, template_variables(var)
    check_framing(system, raw)
    text = _whole_prompt(prompt, stdin)
    loaded, guesser = loading.load_with_draft(model, draft)
    framed = frame(text, loaded.tokenizer, system, raw)
    reply = loaded.generate(
        framed, draft=guesser, special=special, **vars(sampling.options()), **variables, **tools.keywords
    )
    if tools.keywords:
        print_json(reply.message)
    else:
        print_stream(reply)


def _whole_prompt(prompt: str | None, stdin: bool | None) -> str:
    if stdin is False:
        if prompt is None:
            raise ValueError("--no-stdin needs a prompt")
        return prompt
    piped = read_input() if stdin or prompt is None else read_input_if_piped()
    return "\n\n".join(part for part in (piped, prompt) if part)
