"""Refuses a conversation of which the chat template would leave something out.

A template skips what it does not know, such as a role or tool calls, and says nothing. So the conversation is rendered
once more with a tracer in place of each text and each call's name, and every tracer must come out.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tpu_mm.errors import RequestError
from tpu_mm.inputs.messages import MESSAGE_KEYS, Message
from tpu_mm.inputs.parts import Part, refuse_unknown_keys
from tpu_mm.inputs.templates import TRACER, Template, tracer


def refuse_omissions(
    messages: list[Message],
    template: Template,
    for_template: Callable[[Message], dict[str, Any]],
    options: Mapping[str, Any],
) -> None:
    traced: dict[str, str] = {}  # what each tracer stands for
    conversation = []
    for number, message in enumerate(messages, 1):
        named = [key for key in message.fields if str(key) in template.source]
        refuse_unknown_keys(message.fields, [*MESSAGE_KEYS, *named], f"message {number}")
        conversation.append(for_template(_traced(message, f"message {number} ({message.role})", traced)))
    written = template.attempt(conversation, **options)
    if written is None:  # it insists on certain words
        return
    shown = set(TRACER.findall(written))
    for text, what in traced.items():
        if text not in shown:
            raise RequestError(f"the chat template leaves out {what}; remove that, or give another --chat-template")


def _traced(message: Message, where: str, traced: dict[str, str]) -> Message:
    def trace(what: str) -> str:
        text = tracer(len(traced))
        traced[text] = f"{what} of {where}"
        return text

    parts = []
    for number, part in enumerate(message.parts, 1):
        if part.kind == "text" and part.value.strip():
            part = Part("text", trace(f"part {number}" if len(message.parts) > 1 else "the text"))
        parts.append(part)
    calls = []
    for call in message.tool_calls:
        name, arguments = trace("the tool_calls"), call["function"]["arguments"]
        if isinstance(arguments, Mapping):  # some templates show only these
            arguments = {**arguments, name: name}
        calls.append({**call, "function": {"name": name, "arguments": arguments}})
    return message._replace(parts=parts, tool_calls=calls)
