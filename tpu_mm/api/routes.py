"""The routes that run the model, for the server and for a batch job's rows. It imports no torch."""

from typing import NamedTuple

CHAT_ROUTE = "/v1/chat/completions"
COMPLETION_ROUTE = "/v1/completions"
RESPONSES_ROUTE = "/v1/responses"
MESSAGES_ROUTE = "/v1/messages"
COUNT_TOKENS_ROUTE = "/v1/messages/count_tokens"
EMBEDDINGS_ROUTE = "/v1/embeddings"
CLASSIFY_ROUTE = "/classify"
SCORE_ROUTE = "/score"
RERANK_ROUTE = "/rerank"
TRANSCRIPTIONS_ROUTE = "/v1/audio/transcriptions"
TRANSLATIONS_ROUTE = "/v1/audio/translations"
AUDIO_ROUTES = (TRANSCRIPTIONS_ROUTE, TRANSLATIONS_ROUTE)


class Route(NamedTuple):
    task: str  # what the model must be able to do
    summary: str
    aliases: tuple[str, ...] = ()  # vLLM's other paths for it


ROUTES = {
    CHAT_ROUTE: Route("generate", "Answer a chat"),
    COMPLETION_ROUTE: Route("generate", "Continue a text"),
    RESPONSES_ROUTE: Route("generate", "Answer in the form of OpenAI's Responses API"),
    MESSAGES_ROUTE: Route("generate", "Answer in the form of Anthropic's Messages API"),
    EMBEDDINGS_ROUTE: Route("embed", "Embed texts, or a chat with media"),
    CLASSIFY_ROUTE: Route("classify", "Give each label's probability"),
    SCORE_ROUTE: Route("score", "Score pairs of a query and a document", aliases=("/v1/score",)),
    RERANK_ROUTE: Route("score", "Order documents by their scores for a query", aliases=("/v1/rerank", "/v2/rerank")),
    TRANSCRIPTIONS_ROUTE: Route("transcribe", "Turn a recording into text or subtitles"),
    TRANSLATIONS_ROUTE: Route("transcribe", "Turn a recording into English text or subtitles"),
}
JSON_ROUTES = tuple(route for route in ROUTES if route not in AUDIO_ROUTES)  # the others take a form


def find_json_route(url: str) -> str | None:
    """The route that a batch row's url means. Azure's files leave out the /v1."""
    for route in JSON_ROUTES:
        if {url, f"/v1{url}"} & {route, *ROUTES[route].aliases}:
            return route
    return None


def is_anthropics(path: str) -> bool:
    return path == MESSAGES_ROUTE or path.startswith(f"{MESSAGES_ROUTE}/")
