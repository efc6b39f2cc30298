"""OpenAI's Responses API, as a translation to and from a chat completion. No response is stored."""
