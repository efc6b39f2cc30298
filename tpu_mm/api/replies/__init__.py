"""Reasoning and tool calls in a chat's answer: each family's formats, their grammars, and the parser."""
