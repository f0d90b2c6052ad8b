"""Tokenises a conversation through the model's chat template, and finds what the assistant says.

Each text is rendered between marks, which are Unicode's noncharacters. They show where the template put it.
"""

import json
import re
from bisect import bisect_right
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from optimus_lightning.data.sample import Sample
from optimus_lightning.errors import OptimusError

_ANSWER, _ANSWER_END, _CALL_END, _TEXT_END, _BREAK, _HIDDEN = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5"
_MARK = re.compile("([\ufdd0-\ufdd5])")
# Special tokens that a model writes within an answer. In a text, all others are spelled out.
_IN_TEXT = re.compile(r"(?<![a-z])(b?box|quad|ref|point|loc|seg|det|grounding|think|tool_call|tool_response)(?![a-z])")
_EMPTY_THOUGHT = re.compile(rf"<think>\s*(?:</think>\s*)?(?={_ANSWER}<think>)")
_json = partial(json.dumps, ensure_ascii=False, default=str)
Span = tuple[int, int]


class Tokens(NamedTuple):
    """A conversation up to its last supervised token. ``items`` has the kind and the text of each placeholder."""

    ids: list[int]
    supervised: list[bool]
    items: list[tuple[str, str]]


class Template:
    """A processor's chat template. ``placeholders`` are the ids that stand for an image, a clip or a video."""

    def __init__(self, processor: Any, last_turn_only: bool = False) -> None:
        self._processor, self._tokenizer, self._last_turn_only = processor, processor.tokenizer, last_turn_only
        if not getattr(processor, "chat_template", None):
            raise OptimusError("The processor has no chat template. Add a chat_template.jinja to the model's folder.")
        if not self._tokenizer.is_fast or self._tokenizer.eos_token is None:
            raise OptimusError("The processor needs a tokenizer with a tokenizer.json and an eos_token.")
        found = {kind: getattr(processor, f"{kind}_token", None) for kind in ("image", "audio", "video")}
        tokens, vocabulary = {kind: str(token) for kind, token in found.items() if token}, self._tokenizer.get_vocab()
        self._stand_ins = {kind: token if token in vocabulary else found["image"] for kind, token in tokens.items()}
        self.placeholders = {vocabulary.get(str(token)) for token in self._stand_ins.values()}
        patterns = {kind: re.escape(token) for kind, token in tokens.items()}
        if video := patterns.get("video"):  # Processors rewrite its neighbours, or put words that join them.
            around = (
                r"(?:<\|vision_start\|>)?{}(?:<\|vision_end\|>)?" if tokens["video"] in vocabulary else r"\s?{}\s*\w*"
            )
            patterns["video"] = around.format(video)
        self._item = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in patterns.items()) or "(?!)")
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        names = {*(name for name in special if not _IN_TEXT.search(name)), *tokens.values()}
        self._control = re.compile("|".join(map(re.escape, sorted(names, key=lambda name: (-len(name), name)))))
        self._end_token = re.compile(rf"\s*({self._control.pattern})")

        question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
        asked, prompt = (self._render(Sample([question]), add_generation_prompt=each) for each in (False, True))
        self._cue = prompt.removeprefix(asked).partition("<think>")[0]  # What follows, the model must learn to write.
        end = self._end_token.match(self._render(Sample([question, answer])).partition(_ANSWER_END)[2])
        self._end, self._takes_tools = end[1] if end else "", False
        call = {"type": "function", "function": {"name": "f", "arguments": {}}}
        turns: list[Any] = [question, answer | {"tool_calls": [call]}, {"role": "tool", "content": "result"}, answer]
        with suppress(OptimusError):
            text = self._render(Sample(turns, tools=[{"type": "function", "function": {"name": "offered"}}]))
            shown = f"offered.*!{_TEXT_END}.*{_CALL_END}.*{re.escape(self._end)}.*result{_TEXT_END}"
            self._takes_tools = bool(end and re.search(shown, text, re.DOTALL))

    def tokenise(self, sample: Sample) -> Tokens:
        text, answers, breaks, items = self._text(sample if self._takes_tools else _tools_as_text(sample))
        for kind, media in sample.media.items():
            if (places := sum(each == kind for each, _ in items)) != len(media):
                cause = f"It has {len(media)} {kind} items, but the model's chat template places {places}."
                raise OptimusError(f"{cause} Use a model that takes {kind} input in such a turn.")
        bos, eos = self._tokenizer.bos_token, self._tokenizer.eos_token_id
        special = not (bos and text.startswith(bos))
        encoded = self._tokenizer(text, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
        pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        kept = [(token, span) for token, span in pairs if token != eos or not _overlaps(breaks, span)]
        supervised = [token not in self.placeholders and _overlaps(answers, span) for token, span in kept]
        if not any(supervised[1:]):
            raise OptimusError("It has no assistant turn to learn from.")
        ids = [token for token, _ in kept[: len(kept) - supervised[::-1].index(True)]]
        return Tokens(ids, supervised[: len(ids)], items[: sum(token in self.placeholders for token in ids)])

    def _render(self, sample: Sample, **options: Any) -> str:
        messages = list(map(self._marked, sample.parts()))
        options |= {"tools": json.loads(self._escaped(_json(sample.tools)))} if sample.tools else {}
        try:
            text = self._processor.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template raises whatever its author chose.
            raise OptimusError(f"The model's chat template refuses the conversation: {error}") from error
        given = _json(messages)
        if any(text.count(mark) < given.count(mark) for mark in (_ANSWER_END, _CALL_END, _TEXT_END)):
            raise OptimusError("The model's chat template leaves out one of its turns, such as a system prompt.")
        return _EMPTY_THOUGHT.sub("", text.replace(_HIDDEN, ""))

    def _text(self, sample: Sample) -> tuple[str, list[Span], list[Span], list[tuple[str, str]]]:
        """The text to tokenise, its trained answers, the tokens that break up literal ones, and its items."""
        rendered, eos, start, said = self._render(sample), self._tokenizer.eos_token, None, 0
        items = [(str(match.lastgroup), match[0]) for match in self._item.finditer(rendered)]
        text, *rest = _MARK.split(self._item.sub(lambda match: str(self._stand_ins[str(match.lastgroup)]), rendered))
        answers: list[Span] = []
        breaks: list[Span] = []
        for mark, segment in zip(rest[::2], rest[1::2], strict=True):
            if mark == _BREAK:  # With a token in its midst, a literal is read as text.
                breaks.append((len(text), len(text := text + eos)))
            elif mark == _ANSWER and start is None:
                start = len(text) if (cue := text.rfind(self._cue, said)) < 0 else cue + len(self._cue)
            elif mark in (_ANSWER_END, _CALL_END) and start is not None:
                segment = segment if self._end else eos + segment  # or the model would never learn to stop
                ending = self._end_token if mark == _ANSWER_END else re.compile(f"(?s).*?{re.escape(self._end)}")
                answers.append((start, len(text) + (end.end() if (end := ending.match(segment)) else 0)))
                start = None
            said, text = len(text), text + segment
        trained = [each.get("loss", True) for each in sample.messages if each["role"] == "assistant"]
        if len(answers) != len(trained):
            raise OptimusError("The model's chat template rewrites one of its assistant turns.")
        answers = [span for span, wanted in zip(answers, trained, strict=True) if wanted]
        return text, answers[-1:] if self._last_turn_only else answers, breaks, items

    def _escaped(self, text: str) -> str:
        """The text with its control tokens broken up. Think blocks are hidden, as templates drop early ones."""
        text = self._control.sub(lambda token: token[0][0] + _BREAK + token[0][1:], _MARK.sub("", text))
        return text.replace("think>", f"think{_HIDDEN}>")

    def _marked(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message with marks around each text. White space stays outside them, where a template can trim it."""
        answers, calls = message["role"] == "assistant", json.loads(self._escaped(_json(message.get("tool_calls"))))
        parts = [part for part in message["content"] if not calls or part.get("text") != ""]
        if answers and not calls and parts[-1]["type"] != "text":
            parts.append({"type": "text", "text": ""})
        for index, part in enumerate(parts):
            if part["type"] == "text":
                text = self._escaped(part["text"])
                core, first = text.strip(), len(text) - len(text.lstrip())
                end = _ANSWER_END if answers and not calls and index == len(parts) - 1 else _TEXT_END
                parts[index] = part | {
                    "text": f"{text[:first]}{_ANSWER * answers}{core}{end}{text[first + len(core) :]}"
                }
        if calls:
            calls[-1]["function"]["name"] = f"{_ANSWER}{calls[-1]['function']['name']}{_CALL_END}"
        return {"role": message["role"], "content": parts or ""} | ({"tool_calls": calls} if calls else {})


def _tools_as_text(sample: Sample) -> Sample:
    """The sample for a template without tools: schemas in the system prompt, and calls and results between tags."""
    messages: list[dict[str, Any]] = []
    for before, message in zip([{}, *sample.messages], sample.messages, strict=False):
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        role, text = message["role"], "\n".join(filter(None, [message["content"], *calls]))
        if role == "tool":
            earlier = messages.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            role, text = "user", f"{earlier}<tool_response>\n{text}\n</tool_response>"
        messages.append({"role": role, "content": text, "loss": message.get("loss", True)})
    if sample.tools:
        system = [messages.pop(0)["content"], ""] if messages[0]["role"] == "system" else []
        lines = [*system, "You can call these tools:", "<tools>", *map(_json, sample.tools), "</tools>"]
        messages.insert(0, {"role": "system", "content": "\n".join(lines)})
    return replace(sample, messages=messages, tools=[])


def _overlaps(spans: list[Span], token: Span) -> bool:
    """Whether a token lies in a span. A tokenizer that trims offsets gives a lone space no width, at its end."""
    last = token[1] - 1
    index = bisect_right(spans, last, key=lambda span: span[0]) - 1
    return index >= 0 and min(token[0], last) < spans[index][1]
