"""What a request may ask for. Past any of these, it is refused before there is work on it."""

BODY_BYTES = 16 << 20
REQUESTS = 256  # replies that are under way or waiting, by default
CHOICES = 16  # `n`
REPLIES = 128  # for one request: its prompts times its choices
STOPS, STOP_LENGTH = 64, 1024
TEXTS = 2048  # to embed, or to rerank
TOKENIZED = 1 << 20  # tokens that are counted for a text
SECONDS_TO_SEND = 60.0  # a body
SECONDS_UNREAD = 300.0  # after which a client that takes nothing of its stream is dropped
SECONDS_SILENT = 5.0  # after which a stream gets a keep-alive
