"""A chat template: the form of content that it takes, its turn tokens, and what it would leave out.

These are learnt from trials, which render short conversations with tracers for their texts. A tracer is a number that
is looked for in the output.

A special token that a user types must stay text. transformers does that for a token with marks around it, which are
characters that the tokenizer then removes.
"""

import bisect
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat_messages import MESSAGE_KEYS, Message, Part, refuse_unknown_keys

Conversation = Sequence[Mapping[str, Any]]  # messages as a template gets them

MATCH_NOTHING = re.compile("(?!)")
# The marks around a token that must stay text. One of them alone keeps the text on its two sides from forming a token.
START_MARK, END_MARK = mark_control_tokens("x", re.compile("x")).split("x")

OTHER_ROLES = ("system", "assistant", "tool")  # beside the user
REASONING_TAGS = {"<think>", "</think>"}  # templates write these inside a turn
TAG = re.compile(r"[<\[].+[>\]]")  # the form of a turn token that its tokenizer does not call special
TRIAL_CALL_ID = "call12345"  # Mistral's templates want nine characters
READS_PARTS = re.compile(r"""\bfor \w+ in [^%]*\bcontent\b|['"]type['"]""")  # in the source of a user's template

TRACER = re.compile(r"73049\d{8}")


def _tracer(index: int) -> str:
    """It has only digits, which come through every Jinja filter as they are."""
    return f"73049{index:08}"


FIRST_TEXT = _tracer(0)
SECOND_TEXT = _tracer(1)
HIDDEN_TEXT = _tracer(2)


class ChatTemplate(ABC):
    """What trials tell of any template. The two subclasses answer what is left."""

    def __init__(self, source: str, tokenizer: Any, trial_variables: Mapping[str, Any] | None = None) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._trial_variables = trial_variables or {}

    @property
    @abstractmethod
    def takes_parts(self) -> bool:
        """Whether a user's content is a list of parts, and not one string."""

    @abstractmethod
    def writes_placeholder(self, modality: str, placeholder: str) -> bool:
        """Whether it knows a part of this modality."""

    @abstractmethod
    def reads_key(self, key: str, conversation: Conversation, options: Mapping[str, Any]) -> bool:
        """Whether it uses a key of a message that is not one of OpenAI's."""

    @abstractmethod
    def _may_write(self, token: str) -> bool:
        """Whether it may write this token. It is asked only if the template refuses every trial."""

    def render(self, conversation: Conversation, options: Mapping[str, Any]) -> str:
        return self._tokenizer.apply_chat_template(conversation, chat_template=self.source, tokenize=False, **options)

    def try_render(self, conversation: Conversation, options: Mapping[str, Any]) -> str | None:
        """None if the template refuses the conversation, which it does with errors of every type."""
        try:
            return self.render(conversation, options)
        except Exception:
            return None

    @cached_property
    def string_roles(self) -> frozenset[str]:
        """The roles whose text is one string even where the template takes parts. As in vLLM, a tool's is."""
        roles = [role for role in OTHER_ROLES if role == "tool" or not self._shows_parts(role)]
        return frozenset(role for role in roles if self._shows_string(role))

    @cached_property
    def takes_empty_list(self) -> bool:
        """Whether content may have no parts. Some templates look at the first."""
        return self._trial("assistant", []) is not None

    @cached_property
    def shows_tools(self) -> bool:
        """Whether it tells the model of the tools that it is given."""
        parameters = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}}
        tool = {"type": "function", "function": {"name": FIRST_TEXT, "description": "Looks", "parameters": parameters}}
        options = {**self._trial_variables, "add_generation_prompt": True, "tools": [tool]}
        output = self.try_render([{"role": "user", "content": self._content("user", "Hi")}], options)
        return "tools" in self.source if output is None else FIRST_TEXT in output

    @cached_property
    def turn_tokens(self) -> frozenset[str]:
        """The added tokens that it writes around text. Its source may not have them whole, so its output is read."""
        added_tokens = self._tokenizer.added_tokens_decoder.values()
        tags = {token.content for token in added_tokens if token.special or TAG.fullmatch(token.content)}
        candidates = [tag for tag in tags - REASONING_TAGS if tag.strip()]
        outputs = [self._trial(role, self._content(role, FIRST_TEXT)) for role in ("user", *OTHER_ROLES)]
        output = "\n".join(filter(None, outputs))
        if not output:
            return frozenset(tag for tag in candidates if self._may_write(tag))
        return frozenset(tag for tag in candidates if tag in output)

    def wrapped_placeholder(self, modality: str, placeholder: str) -> str:
        """The placeholder with the tokens that the template puts right around it, such as <|vision_start|>."""
        output = self._media_trial(modality) or ""
        after_first_text = output.partition(FIRST_TEXT)[2]
        between_texts = after_first_text.rpartition(SECOND_TEXT)[0]
        for word in between_texts.split():
            if placeholder in word:
                return word
        return placeholder

    def _content(self, role: str, text: str) -> Any:
        if self.takes_parts and role not in self.string_roles:
            return [text_part(text)]
        return text

    def _shows_string(self, role: str) -> bool:
        return FIRST_TEXT in (self._trial(role, FIRST_TEXT) or "")

    def _shows_parts(self, role: str, texts: Sequence[str] = (FIRST_TEXT, SECOND_TEXT)) -> bool:
        """A template that expects a string may print the whole list. It then also shows a key that it cannot know."""
        parts = [text_part(text) for text in texts]
        parts[0]["trial"] = HIDDEN_TEXT
        output = self._trial(role, parts) or ""
        return all(text in output for text in texts) and HIDDEN_TEXT not in output

    def _media_trial(self, modality: str) -> str | None:
        return self._trial("user", [text_part(FIRST_TEXT), media_part(modality), text_part(SECOND_TEXT)])

    def _trial(self, role: str, content: Any) -> str | None:
        """The output for the shortest conversation that has this message and that the template accepts, if any."""
        options = {**self._trial_variables, "add_generation_prompt": True}
        for conversation in self._conversations_with({"role": role, "content": content}):
            output = self.try_render(conversation, options)
            if output is not None:
                return output
        return None

    def _conversations_with(self, message: dict[str, Any]) -> list[Conversation]:
        if message["role"] == "user":
            return [[message]]
        question = {"role": "user", "content": [text_part("Hi")] if self.takes_parts else "Hi"}
        if message["role"] == "system":
            return [[message, question]]
        if message["role"] == "assistant":
            return [[question, message, question]]
        call = {"id": TRIAL_CALL_ID, "type": "function", "function": {"name": "look", "arguments": {}}}
        result = message | {"tool_call_id": TRIAL_CALL_ID}
        answers = [{"role": "assistant", "content": content} for content in ("Hi", [text_part("Hi")])]
        answers += [answer | {"tool_calls": [call]} for answer in answers]
        return [[question, answer, result] for answer in answers]


class CheckpointTemplate(ChatTemplate):
    """The checkpoint's own template. Its family declares which form it takes, and its source is never searched."""

    def __init__(
        self, source: str, tokenizer: Any, declares_parts: bool, trial_variables: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(source, tokenizer, trial_variables)
        self._declares_parts = declares_parts
        self._media_outputs: dict[str, str | None] = {}  # of each modality's trial

    def for_request(self, variables: Mapping[str, Any]) -> "CheckpointTemplate":
        """Itself, unless it refuses every trial. It may need a variable, so the trials then get the request's."""
        if self._accepts_a_trial or not isinstance(variables, Mapping):
            return self
        return CheckpointTemplate(
            self.source, self._tokenizer, declares_parts=self._declares_parts, trial_variables=variables
        )

    @cached_property
    def takes_parts(self) -> bool:
        """As the family declares, unless a fine-tune has brought a template that renders only the other form."""
        shows_string = self._shows_string("user")
        if self._declares_parts:
            return self._shows_parts("user") or not shows_string
        return not shows_string and self._shows_parts("user", texts=[FIRST_TEXT])

    def writes_placeholder(self, modality: str, placeholder: str) -> bool:
        if modality not in self._media_outputs:
            self._media_outputs[modality] = self._media_trial(modality)
        output = self._media_outputs[modality]
        if output is None:  # it refuses this modality, or else only text on both sides of an item
            output = self._trial("user", [media_part(modality), text_part(FIRST_TEXT)]) or ""
        return placeholder in output

    def reads_key(self, key: str, conversation: Conversation, options: Mapping[str, Any]) -> bool:
        """It does if the output changes when the key is removed, or when its value is replaced."""
        if self._depends_on_key(key, conversation, options):
            return True
        # Some templates use a key only in the last message, as they do with an assistant's reasoning.
        for index, message in enumerate(conversation):
            if key in message:
                ending = {"add_generation_prompt": False, "continue_final_message": False}
                return self._depends_on_key(key, conversation[: index + 1], {**options, **ending})
        return False

    def _depends_on_key(self, key: str, conversation: Conversation, options: Mapping[str, Any]) -> bool:
        removed = [dict(message) for message in conversation]
        replaced = [dict(message) for message in conversation]
        for index, message in enumerate(conversation):
            if key in message:
                del removed[index][key]
                replaced[index][key] = HIDDEN_TEXT
        outputs = {self.try_render(variant, options) for variant in (conversation, removed, replaced)}
        return len(outputs) > 1

    def _may_write(self, token: str) -> bool:
        """Every token counts, which is the safe side: a user then cannot type any of them."""
        return True

    @cached_property
    def _accepts_a_trial(self) -> bool:
        return any(self._trial("user", content) is not None for content in ("Hi", [text_part("Hi")]))


class UserTemplate(ChatTemplate):
    """A template from --chat-template or a request. Nothing declares its form, so its source may be searched."""

    @cached_property
    def takes_parts(self) -> bool:
        if self._shows_parts("user"):
            return True
        if self._shows_string("user"):
            return False
        # No trial tells, as when the template needs a variable of the request's.
        return bool(READS_PARTS.search(self.source))

    def writes_placeholder(self, modality: str, placeholder: str) -> bool:
        return modality in self.source

    def reads_key(self, key: str, conversation: Conversation, options: Mapping[str, Any]) -> bool:
        return key in self.source

    def _may_write(self, token: str) -> bool:
        return token in self.source


def text_part(text: str) -> dict[str, Any]:
    """It has the text twice, since Pixtral's first template reads `content`."""
    return {"type": "text", "text": text, "content": text}


def media_part(modality: str) -> dict[str, Any]:
    """The modality is a key too, since Qwen2-Audio's template tells a part by its keys."""
    return {"type": modality, modality: ""}


def token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches any of the tokens, and the longest where one starts with another."""
    longest_first = sorted(tokens, key=len, reverse=True)
    if not longest_first:
        return MATCH_NOTHING
    return re.compile("|".join(map(re.escape, longest_first)))


def mark(value: Any, tokens: re.Pattern[str]) -> Any:
    """Marks the tokens in every string of a value. That includes keys, since a tool call's arguments are printed."""
    if isinstance(value, Mapping):
        return {mark(key, tokens): mark(entry, tokens) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [mark(entry, tokens) for entry in value]
    return mark_control_tokens(value, tokens)


def mark_parts(texts: Sequence[str], tokens: re.Pattern[str]) -> list[str]:
    """Marks each text, and breaks up a token that several texts would form once a template trims and joins them."""
    marked = [mark(text, tokens) for text in texts]
    trimmed = [text.strip() for text in marked]
    ends = list(itertools.accumulate(map(len, trimmed)))
    for match in tokens.finditer("".join(trimmed)):
        index = bisect.bisect_right(ends, match.start())  # of the text in which the token starts
        if ends[index] < match.end():
            words = marked[index].rstrip()
            trailing_space = marked[index][len(words) :]
            marked[index] = words + END_MARK + trailing_space
    return marked


def remove_marks(text: str) -> str:
    return mark_control_tokens(text, MATCH_NOTHING)


def refuse_omissions(
    messages: list[Message],
    template: ChatTemplate,
    format_message: Callable[[Message], dict[str, Any]],
    options: Mapping[str, Any],
) -> None:
    """A template silently skips what it does not know, such as a role or tool calls.

    So the conversation is rendered once more with a tracer in place of each text and each call's name, and every
    tracer must come out.
    """
    descriptions: dict[str, str] = {}  # a tracer -> what it stands for
    conversation = []
    for number, message in enumerate(messages, 1):
        traced = _with_tracers(message, f"message {number} ({message.role})", descriptions)
        conversation.append(format_message(traced))

    is_read: dict[Any, bool] = {}  # for each key that is not OpenAI's
    for number, message in enumerate(messages, 1):
        for key in message.fields:
            if key in MESSAGE_KEYS:
                continue
            if key not in is_read:
                is_read[key] = template.reads_key(str(key), conversation, options)
            if not is_read[key]:
                refuse_unknown_keys({key: message.fields[key]}, MESSAGE_KEYS, f"message {number}")

    output = template.try_render(conversation, options)
    if output is None:  # the template insists on certain words, so tracers tell nothing
        return
    shown = set(TRACER.findall(output))
    for tracer, description in descriptions.items():
        if tracer not in shown:
            raise RequestError(
                f"the chat template leaves out {description}; remove that, or give another --chat-template"
            )


def _with_tracers(message: Message, where: str, descriptions: dict[str, str]) -> Message:
    """Adds each new tracer to `descriptions`."""

    def new_tracer(what: str) -> str:
        tracer = _tracer(len(descriptions))
        descriptions[tracer] = f"{what} of {where}"
        return tracer

    parts = []
    for number, part in enumerate(message.parts, 1):
        if part.kind == "text" and part.value.strip():
            what = f"part {number}" if len(message.parts) > 1 else "the text"
            part = Part("text", new_tracer(what))
        parts.append(part)
    tool_calls = []
    for call in message.tool_calls:
        # One tracer must come out. Some templates show only the arguments, so it is there whenever there are any.
        tracer = new_tracer("the tool_calls")
        name = "function"  # not the real one, for which a template may have a form that picks its arguments
        arguments = call["function"]["arguments"]
        is_mapping = isinstance(arguments, Mapping)
        if not (is_mapping and arguments):
            name = tracer
        if is_mapping:
            arguments = {**arguments, tracer: tracer}
        tool_calls.append({**call, "function": {"name": name, "arguments": arguments}})
    return message._replace(parts=parts, tool_calls=tool_calls)
