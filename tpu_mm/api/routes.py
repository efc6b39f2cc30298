"""The paths of the routes that run the model."""

CHAT_ROUTE = "/v1/chat/completions"
COMPLETION_ROUTE = "/v1/completions"
TRANSCRIPTIONS_ROUTE = "/v1/audio/transcriptions"
TRANSLATIONS_ROUTE = "/v1/audio/translations"
AUDIO_ROUTES = (TRANSCRIPTIONS_ROUTE, TRANSLATIONS_ROUTE)
