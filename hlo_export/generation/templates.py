"""A tokenizer's chat template, in a form that gives the same prompt inside LiteRT-LM.

The runtime keeps its cache from turn to turn. It renders the chat so far, and then the chat with the new
question and `add_generation_prompt`. The second must start with the first, and the model gets the difference.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from hlo_export.errors import ExportError

Messages = list[dict[str, Any]]

PICTURE = "HloExportPicture"  # stands for one in a content, if the template looks for this
_QUESTION, _ANSWER = "HloExportQuestion", "HloExportAnswer"  # to find their places in a prompt
# The runtime hands over each content as a list of parts, which most templates cannot take.
_INPUTS = """
{% set tools = tools if tools else none %}
{% set documents = documents if documents else none %}
{% set joined = namespace(messages=[], text="") %}
{% for message in messages %}
{% set role = "assistant" if message.role == "model" else message.role %}
{% set joined.text = message.content if message.content is string else "" %}
{% for part in message.content or [] if part.text is defined or part.type == "image" %}
{% set joined.text = joined.text ~ (part.text if part.text is defined else picture_mark) %}
{% endfor %}
{% set joined.messages = (joined.messages + [dict(message, role=role, content=joined.text)])|list %}
{% endfor %}
{% set messages = joined.messages %}
"""
# Many templates write the last answer in another way than the earlier ones. So the chat so far is rendered
# with one more question, and cut where that question's turn opens.
_BEFORE = """
{% set awaits_question = not add_generation_prompt and messages and messages[-1].role == "assistant"
 and not messages[-1].tool_calls %}
{% if awaits_question %}
{% set messages = (messages + [{"role": "user", "content": next_question}])|list %}
{% set add_generation_prompt = true %}
{% endif %}
{% set whole_chat %}
"""
_AFTER = """
{% endset %}
{% if awaits_question %}
{% set so_far = (whole_chat|split(next_question)|list)[:-1]|join(next_question) %}
{{ (so_far|split(turn_opening)|list)[:-1]|join(turn_opening) if turn_opening else so_far }}
{% else %}{{ whole_chat }}{% endif %}
"""
_PLAIN_TEXT = "{% for message in messages %}{{ message.content }}{% endfor %}"
_TALK = ["Hello there.", "Hi.", ' Is "2 < 3"?\nSay é. ', "<think>\nIt is.\n</think>\n\nYes.\n", "Thank you."]


@dataclasses.dataclass(frozen=True)
class Turn:
    """A question after some messages, and transformers' prompt for them all."""

    history: Messages
    question: str
    prompt: str


@dataclasses.dataclass(frozen=True)
class Template:
    text: str
    opening: str  # what stands between the end of an answer's turn and the next question
    turns: Sequence[Turn]  # to check it by


def refusal(reason: str) -> ExportError:
    return ExportError(
        f"the chat template cannot be packed: {reason}\n"
        "  fix: pass another with --chat-template FILE, or export a .tflite file with --task generation"
    )


def for_runtime(tokenizer: Any, stop: Collection[int]) -> Template:
    """A model without a template continues the text of the messages."""
    import jinja2

    from hlo_export.generation import minijinja

    own = tokenizer.get_chat_template() if tokenizer.chat_template else _PLAIN_TEXT
    try:
        body = minijinja.translated(own)
        opening, turns = _opening(tokenizer, own, stop), _turns(tokenizer, own)
    except (minijinja.Untranslatable, jinja2.TemplateError, TypeError, ValueError) as error:
        raise refusal(str(error)) from error
    tokens = {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    names = {"bos_token": "", "eos_token": "", **tokens, "next_question": _QUESTION, "turn_opening": opening}
    names["picture_mark"] = PICTURE if PICTURE in own else ""
    constants = "".join(f"{{% set {name} = {minijinja.literal(text)} %}}" for name, text in names.items())
    before, after = ((_INPUTS + _BEFORE).replace("\n", ""), _AFTER.replace("\n", ""))
    return Template(constants + before + body + after, opening, turns)


def _messages(texts: Sequence[str]) -> Messages:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def _rendered(tokenizer: Any, template: str, messages: Messages, asks: bool = True) -> str:
    return tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=asks, tokenize=False
    )


def _opening(tokenizer: Any, template: str, stop: Collection[int]) -> str:
    """The model writes an answer's turn up to its stop token. What follows comes with the next question."""
    messages = _messages([_TALK[0], _ANSWER, _QUESTION])
    whole = _rendered(tokenizer, template, messages)
    if _QUESTION not in _rendered(tokenizer, template, messages[2:]):
        raise refusal("it leaves out a message whose content is a string")
    between = whole.rpartition(_QUESTION)[0].rpartition(_ANSWER)[2]
    ends = [text for token in stop if (text := tokenizer.decode([token])) and text in between]
    if ends:
        return between.partition(min(ends, key=between.index))[2]
    closing = _rendered(tokenizer, template, messages[:2], asks=False).rpartition(_ANSWER)[2]
    return between.removeprefix(closing.removesuffix(tokenizer.eos_token or ""))


def _turns(tokenizer: Any, template: str) -> list[Turn]:
    import jinja2

    turns = []
    for system in ([], [{"role": "system", "content": "Be brief."}]):
        for count in range(1, len(_TALK) + 1, 2):
            messages = system + _messages(_TALK[:count])
            try:
                turns.append(Turn(messages[:-1], _TALK[count - 1], _rendered(tokenizer, template, messages)))
            except jinja2.TemplateError:
                if not system:  # some templates refuse a system message, and then do so in the runtime too
                    raise
    if PICTURE in template:
        question = PICTURE + _TALK[0]
        turns.append(Turn([], question, _rendered(tokenizer, template, _messages([question]))))
    return turns
