"""The layouts of a row: how its fields make a conversation. A message's content is still text or typed parts."""

import json
import re
import reprlib
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from optimus_lightning.data import fields as names
from optimus_lightning.data.fields import ANSWERS, CAPTIONS, CHATS, LOSS, PROMPTS, REASONING, REPLIES, Fields
from optimus_lightning.data.values import as_list, as_text, blank, structured
from optimus_lightning.errors import OptimusError

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")
_ROLES |= dict.fromkeys(("tool", "tool_response", "function", "function_response", "observation", "ipython"), "tool")
_CALLS = ("tool_calls", "tool_call", "function_call")  # as fields, and as roles
_ASKS, _ANSWERS = ("user", "human", *PROMPTS, "input"), ("assistant", "gpt", "bot", *REPLIES)  # in a pair of turns
_GOOD: tuple[str, ...] = ("label", "kto_tag", "correct", "is_correct", "accepted", "chosen", "is_chosen")
_GOOD += tuple(name for name in LOSS if name != "is_train")  # which is a row's split
_BESIDE = tuple(name for kind in names.MEDIA for name in (kind, f"{kind}s"))
_THOUGHT = re.compile(r"\s*(<think>.*?</think>)", re.DOTALL)
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_RECORDS = re.compile(r"""\[?\s*\{.*?['"](?:role|from)['"]\s*:""", re.IGNORECASE | re.DOTALL)  # that may be messages


def conversation(row: Fields, has_media: bool) -> tuple[list[Message], bool]:
    """The messages, and whether the answers were given as messages."""
    chosen = _as_chat(row, row.peek(("chosen",)))
    whole = len(chosen) > 1 and row.peek(CHATS) in (None, chosen) and not _as_chat(row, row.peek(("prompt",)))
    if (chat := row.take((*CHATS, "chosen") if whole else CHATS)) is not None:
        messages, as_messages = _chat(row, chosen if whole else chat), True
        if messages[-1]["role"] != "assistant" and (reply := row.take(REPLIES)) is not None:
            messages = _masked(messages) + _answer(row, reply)
    else:
        messages, as_messages = _prompt_and_answer(row, has_media)
    if (system := row.peek(names.SYSTEMS)) is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(system, "system")})
        row.take(names.SYSTEMS)
    if messages[-1]["role"] == "assistant" and "reasoning" not in messages[-1]:
        messages[-1]["reasoning"] = row.take(REASONING)
    bad = [name for name, good in row.take_flags(_GOOD).items() if not good]
    if bad := bad + [name for name, rejected in row.take_flags(("rejected", "is_rejected")).items() if rejected]:
        cause = f"Its {bad[0]} marks it as a rejected answer, which is never trained on."
        raise OptimusError(f"{cause} Or does it mean something else? {row.advice({bad[0]: None})}")
    return messages, as_messages


def tools_of(row: Fields) -> list[dict[str, Any]]:
    tools = [structured(each, "tools") for each in as_list(row.take(names.TOOLS))]
    if not all(isinstance(each, Mapping) for each in tools):
        raise OptimusError(f"Its tools must be a list of JSON schemas, not {reprlib.repr(tools)}.")
    return [each if "function" in each else {"type": "function", "function": each} for each in tools]


def _prompt_and_answer(row: Fields, has_media: bool) -> tuple[list[Message], bool]:
    replied = row.peek(REPLIES) is not None
    asks = row.peek(("text",) if row.names.isdisjoint(PROMPTS) else PROMPTS) is not None
    # Neither a question nor a title stands in for an answer that was left empty.
    group: tuple[str, ...] = ANSWERS if row.given.isdisjoint(CAPTIONS) else (*REPLIES, *CAPTIONS)
    group = REPLIES if asks and not row.names.isdisjoint(REPLIES) else group
    answer = row.take(group)
    prompts = row.take_all(PROMPTS[:-1])
    for name in ("prompt", "input", "text") if replied else ("prompt", "input"):
        for value in row.take_all((name,)):  # Alpaca's copies of the whole row are left out.
            repeats = name != "input" and prompts and _repeats(row, value, prompts[0], answer)
            prompts += [] if repeats or (name == "text" and value == answer) else [value]
    if answer is None or not (prompts or has_media):
        wanted = (*CHATS, *(group if answer is None else (*PROMPTS, *sorted(names.LINKS))))
        empty = [f"Its {name} is empty." for name in wanted if name in row.names]
        listed = f"It needs {names.LAYOUTS}. Its fields are: {', '.join(sorted(row.names)) or 'none':.200}."
        raise OptimusError(empty[0] if empty else f"{listed} {row.advice()}")
    messages = _chat(row, history) if (history := as_list(row.take(("history",)))) else []
    if len(prompts) == 1 and (chat := _as_chat(row, prompts[0])):  # TRL's prompt and completion
        messages += _masked(_chat(row, chat))
        if len(replies := _as_chat(row, answer)) > len(chat) and replies[: len(chat)] == chat:  # It repeats the prompt.
            answer = replies[len(chat) :]
    else:
        lines, answer = _choices(row, answer)
        texts = dict.fromkeys(as_text(each, "The prompt") for each in prompts)
        lines = [] if all(line in "\n".join(texts) for line in lines) else lines
        messages.append({"role": "user", "content": "\n".join([*texts, *lines])})
    return messages + _answer(row, answer), bool(_as_chat(row, answer))


def _answer(row: Fields, answer: Any) -> list[Message]:
    if chat := _as_chat(row, answer):
        return _chat(row, chat)
    if isinstance(answer, list) and len(answer) > 1:
        raise OptimusError(f"It has {len(answer)} answers or captions. Give each a row of its own.")
    return [{"role": "assistant", "content": answer}]


def _masked(messages: list[Message]) -> list[Message]:
    return [message | {"loss": False} if message["role"] == "assistant" else message for message in messages]


def _choices(row: Fields, answer: Any) -> tuple[list[str], Any]:
    """A line for each choice, and the answer. One that is a choice's number, counted from 0, becomes its letter."""
    given = _by_letter(row)
    texts, said = {letter: as_text(text, "A choice") for letter, text in given.items()}, str(answer).strip()
    spelt = [letter for letter, text in texts.items() if text == said and (row.is_text or given[letter] == answer)]
    sign = "" if any(text.startswith("-") for text in texts.values()) else "-?"
    if texts and said not in texts and re.fullmatch(sign + r"\d{1,9}(\.0)?", said):
        if not spelt and any(role == "a" and name.endswith("1") for name, role in row.columns.items()):
            raise OptimusError(f"Its answer {answer} may count from 0, or from 1 as its columns do. Give the letter.")
        letters = ascii_uppercase if texts.keys() <= set(ascii_uppercase) else list(texts)
        counted = dict(enumerate(letters)).get(int(float(said)))
        if not spelt and counted not in texts:
            raise OptimusError(f"Its answer is {answer}, but its {len(texts)} choices count from 0. Give the letter.")
        if spelt and counted in texts and counted not in spelt:
            raise OptimusError(f"Its answer {answer} may be a choice or the number of another. Give the letter.")
        answer = spelt[0] if spelt else counted
    elif texts and not spelt and re.fullmatch("[A-Z]", said) and said not in map(str.upper, texts):
        raise OptimusError(f"Its answer is {said}, but its choices are {', '.join(texts):.60}.")
    lettered = all(re.match(rf"\(?{re.escape(letter)}[.):]", text) for letter, text in texts.items())
    return [text if lettered else f"{letter}. {text}" for letter, text in texts.items()], answer


def _by_letter(row: Fields) -> dict[str, Any]:
    """A row's choices. Each keeps its own letter, also where a column before it is empty."""
    if (choices := row.take(names.CHOICES)) is None:
        columns = names.LETTERS if {"a", "b"} <= row.names else ()
        return {name.upper(): text for name in columns if (text := row.take((name,))) is not None}
    if isinstance(choices, Mapping):
        are_lists = choices.keys() == {"label", "text"} and all(isinstance(each, list) for each in choices.values())
        pairs = zip(choices["label"], choices["text"], strict=True) if are_lists else choices.items()  # as in ARC
    elif isinstance(choices, list | tuple) and len(choices) <= 26:
        pairs = zip(ascii_uppercase, choices, strict=False)
    else:
        raise OptimusError(f"Its choices must be a list of up to 26 texts, not {reprlib.repr(choices)}.")
    return {str(letter): text for letter, text in pairs if not blank(text)}


def _as_chat(row: Fields, value: Any) -> list[Any]:
    """The value as a list of messages. It is empty for captions, typed parts and other records."""
    if row.is_text and isinstance(value, str) and _RECORDS.match(value):
        value = structured(value, "prompt or completion")
    keys = [set(map(names.field_name, each)) for each in as_list(value) if isinstance(each, Mapping)]
    is_chat = any(each & {"role", "from"} and each & {"content", "value", *_CALLS} for each in keys)
    return as_list(value) if is_chat else []


def _repeats(row: Fields, whole: Any, prompt: Any, answer: Any) -> bool:
    """Whether it is a text that holds the prompt and, after that, the answer."""
    if not isinstance(whole, str):
        return False
    for part in (prompt, answer):
        for text in [each["content"] for each in _chat(row, chat)] if (chat := _as_chat(row, part)) else [part]:
            if (at := whole.find(words := str(text).strip())) < 0:
                return False
            whole = whole[at + len(words) :]
    return True


def _chat(row: Fields, chat: Any) -> list[Message]:
    if isinstance(chat, Mapping) and all(isinstance(each, list) for each in chat.values()):  # as `datasets` once saved
        chat = [dict(zip(chat, values, strict=True)) for values in zip(*chat.values(), strict=True)]
    if not isinstance(chat, list | tuple) or not chat:
        raise OptimusError(f"The conversation must be a list of messages, not {reprlib.repr(chat)}.")
    messages: list[Message] = []
    for number, record in enumerate(chat, 1):
        if isinstance(record, list | tuple) and len(record) == 2:
            record = {"user": record[0], "assistant": record[1]}
        for message in _messages(row.inner(record, f"Message {number}"), f"Message {number}"):
            last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
            only_calls = "tool_calls" in message and not message["content"] and "reasoning" not in message
            if last and only_calls and last.get("loss") == message.get("loss"):  # They belong to the turn before.
                last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
    return messages


def _messages(fields: Fields, what: str) -> list[Message]:
    """A record as one message, or as two if it is a pair of turns."""
    given, content, calls = fields.take(("role", "from")), fields.take(("content", "value")), fields.take(_CALLS)
    role, before = str(given).strip().lower(), []
    if given is None and not (fields.names.isdisjoint(_ASKS) or fields.names.isdisjoint(_ANSWERS)):
        before = [{"role": "system", "content": text} for text in fields.take_all(names.SYSTEMS)]
        before.append({"role": "user", "content": fields.take(_ASKS) or ""})
        role, content = "assistant", fields.take(_ANSWERS)
    elif role in _CALLS:
        role, content, calls = "assistant", None, content
        if isinstance(calls, str) and (thought := _THOUGHT.match(calls)):  # as LLaMA-Factory writes it
            content, calls = thought[1], calls[thought.end() :]
    if role not in _ROLES:
        raise OptimusError(f"{what} has the role {reprlib.repr(given)}. Use system, user, assistant or tool.")
    if fields.peek(_BESIDE) is not None:
        raise OptimusError(f"{what} has media beside its content. Use typed parts, or the row's images and audios.")
    if content is None and calls is None:
        raise OptimusError(f"{what} has no content.")
    if _ROLES[role] == "tool" and isinstance(content, Mapping) and "type" not in content:
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: Message = {"role": _ROLES[role], "content": "" if content is None else content}
    trains = all(fields.take_flags(LOSS).values()) & (not any(fields.take_flags(("masked",)).values()))
    fields.is_answer = message["role"] == "assistant"
    if (weight := fields.peek(LOSS)) is not None:
        raise OptimusError(f"{what} has the weight {reprlib.repr(weight)}, but a turn is trained or not. Use 1 or 0.")
    if fields.is_answer:
        extras = {"reasoning": fields.take(REASONING), "tool_calls": calls and _calls(calls, what)}
        message |= {key: value for key, value in extras.items() if value} | ({} if trains else {"loss": False})
    elif calls is not None:
        raise OptimusError(f"{what} has a tool call, which only the assistant can make.")
    return [*before, message]


def _calls(calls: Any, what: str) -> list[dict[str, Any]]:
    """Tool calls as chat templates take them, with their arguments as objects."""
    found = []
    for call in as_list(structured(calls, "tool call")):
        call = call.get("function", call) if isinstance(call := structured(call, "tool call"), Mapping) else None
        if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
            raise OptimusError(f"{what} has a tool call that is not an object with a name and arguments.")
        given = [key for key in call if key not in ("name", "id", "call_id", "type", "index") and not blank(call[key])]
        if len(given) > 1 or not set(given) <= set(_ARGUMENTS):
            raise OptimusError(f"{what} has a tool call with {reprlib.repr(given)}. It takes a name and arguments.")
        arguments = structured(call[given[0]], "tool call") if given else {}
        found.append({"type": "function", "function": {"name": call["name"], "arguments": arguments}})
    return found
