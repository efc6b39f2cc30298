"""Offline jobs in OpenAI's batch format, which resume where they were stopped."""
