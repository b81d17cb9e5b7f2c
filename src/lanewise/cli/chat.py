"""`lanewise chat`."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import partial

from lanewise.cli.conversation import Conversation, Message
from lanewise.cli.options import USUAL_SAMPLING, Loading, Sampling, Tools, Variables, template_variables
from lanewise.cli.reading import decode
from lanewise.cli.terminal import note, print_stream
from lanewise.engine.deltas import as_message
from lanewise.engine.reply import Reply

_Generate = Callable[[list[Message]], Reply]
_LEAVING = {"/exit", "/quit", "/bye", "exit", "quit"}
_HELP = """\
/clear      start again
/exit       leave, as Ctrl-D does
Ctrl-C      cut an answer short, or drop what you have typed
Alt-Enter   start a new line; a paste is one message too
Up, Ctrl-R  bring back an earlier message"""


def chat(
    model: str,
    /,
    *,
    system: str | None = None,
    var: Variables = (),
    draft: str = "auto",
    sampling: Sampling = USUAL_SAMPLING,
    tools: Tools = Tools(),
    loading: Loading = Loading(),
) -> None:
    """Hold a conversation.

    Ctrl-C cuts an answer short, /clear starts again, and Ctrl-D leaves. From a pipe, each line is a message.
    With --tools, each call is shown, and the next message is its result.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M.
        system: A system message.
        draft: What guesses tokens ahead: auto, lookup, a smaller model, or none. It never changes the text.
    """
    variables = template_variables(var)
    options = vars(sampling.options())
    loaded, guesser = loading.load_with_draft(model, draft)
    generate: _Generate = partial(loaded.generate, draft=guesser, **options, **variables, **tools.keywords)
    conversation = Conversation(loaded, system, variables | {"tools": tools.tools}, sampling.max_tokens)
    # These refuse a model with no template, and bad options or tools, before anything is typed.
    blank, _ = conversation.prompt(conversation.message(""))
    (generate(blank) if tools.keywords else loaded.generate([0], draft=guesser, **options)).cancel()

    is_typed = sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty())
    for message in map(str.strip, _typed() if is_typed else _piped()):
        if message.lower() in _LEAVING:
            return
        if message == "/clear":
            conversation.clear()
            note("the conversation starts again")
        elif message in ("/help", "/?"):
            print(_HELP, file=sys.stderr)
        elif re.fullmatch(r"/[a-z]+", message):
            note(f"{message} is not a command: /help lists them")
        elif message:
            try:
                _answer(conversation.message(message), conversation, generate, has_tools=bool(tools.tools))
            except KeyboardInterrupt:
                if not is_typed:
                    raise
            except ValueError as error:  # such as a message that is too long; the conversation goes on
                note(str(error))


def _typed() -> Iterable[str]:
    from lanewise.cli.editor import typed_messages

    print("Ctrl-D or /exit leaves, and /help lists the rest.", file=sys.stderr)
    return typed_messages()


def _piped() -> Iterable[str]:
    return (decode(line, "standard input") for line in sys.stdin.buffer)


def _answer(new: Message, conversation: Conversation, generate: _Generate, has_tools: bool) -> None:
    """A reply that is cut short is remembered as far as it went. A turn with no reply at all is not."""
    if len(conversation.unanswered_calls) > 1:
        conversation.add(new)
        return
    messages, dropped = conversation.prompt(new)
    if dropped:
        note(f"the context is full, so the oldest {f'{dropped} turns are' if dropped > 1 else 'turn is'} forgotten")
    reply, pieces = generate(messages), list[str]()
    try:
        print_stream(reply, pieces)
    finally:
        if pieces:
            reply.cancel()
            answer = as_message([*reply.deltas()]) if has_tools else {"role": "assistant", "content": "".join(pieces)}
            conversation.add(new, answer)
    for call in conversation.unanswered_calls:
        note("give the result of {name}({arguments})".format_map(call["function"]))
