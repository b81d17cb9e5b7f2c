"""Typing a chat's messages. Their history stays in memory, since what people tell a local model is private."""

from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from lanewise.cli.terminal import note

_KEYS = KeyBindings()


def typed_messages() -> Iterator[str]:
    """Until Ctrl-D."""
    output = create_output(always_prefer_tty=True)
    session = PromptSession[str]("> ", key_bindings=_KEYS, prompt_continuation="  ", output=output)
    while True:
        try:
            message = session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                note("Ctrl-D or /exit leaves")
        else:
            yield message


@_KEYS.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_KEYS.add("enter")
def _send(event: KeyPressEvent) -> None:
    """A terminal that does not mark a paste sends it as keys, all at once. A command is not part of one."""
    waiting = "".join(press.data for press in event.key_processor.input_queue if not isinstance(press.key, Keys))
    if waiting and not waiting.startswith("/") and not event.current_buffer.text.startswith("/"):
        _new_line(event)
    else:
        event.current_buffer.validate_and_handle()
