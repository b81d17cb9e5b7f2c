"""For each path that takes a POST: its body, and the function that answers it."""

from lanewise.integrations.server.body import Body
from lanewise.integrations.server.endpoint import Answerer
from lanewise.integrations.server.protocols import chat, completions, embeddings, messages, responses, tokens

PROTOCOLS: dict[str, tuple[type[Body], Answerer]] = {
    "/v1/chat/completions": (chat.Chat, chat.answer),
    "/v1/completions": (completions.Completion, completions.answer),
    "/v1/responses": (responses.Responses, responses.answer),
    "/v1/messages": (messages.Messages, messages.answer),
    "/v1/messages/count_tokens": (messages.Messages, messages.count_tokens),
    "/v1/embeddings": (embeddings.Embedding, embeddings.embed),
    "/v1/rerank": (embeddings.Ranking, embeddings.rerank),
    "/tokenize": (tokens.Tokenizing, tokens.tokenize),
    "/detokenize": (tokens.Detokenizing, tokens.detokenize),
}
