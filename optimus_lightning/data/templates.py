"""Tokenises a conversation through the model's chat template, and finds what the assistant says.

Each text is rendered between marks, which are Unicode's noncharacters. They show where the template put it.
"""

import re
from bisect import bisect_right
from typing import Any, NamedTuple

from optimus_lightning.data.sample import Sample
from optimus_lightning.errors import OptimusError

_PROMPT, _ANSWER, _TEXT_END, _ANSWER_END = "\ufdd0\ufdd1\ufdd2\ufdd3"
_MARK = re.compile("([\ufdd0-\ufdd3])")
Span = tuple[int, int]


class Tokens(NamedTuple):
    """A conversation up to its last supervised token, with one placeholder for each image or clip."""

    ids: list[int]
    supervised: list[bool]


class Template:
    """A processor's chat template. ``placeholders`` has each kind of media's token, and ``kinds`` each id's kind."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer
        if not getattr(processor, "chat_template", None):
            raise OptimusError("The processor has no chat template. Add a chat_template.jinja to the model's folder.")
        if not self._tokenizer.is_fast or self._tokenizer.eos_token is None:
            raise OptimusError("The processor needs a tokenizer with a tokenizer.json and an eos_token.")
        found = {kind: getattr(processor, f"{kind}_token", None) for kind in ("image", "audio")}
        self.placeholders = {kind: str(token) for kind, token in found.items() if token}
        self.kinds = {self._tokenizer.convert_tokens_to_ids(token): kind for kind, token in self.placeholders.items()}
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        names = sorted({*special, *self.placeholders.values()}, key=lambda name: (-len(name), name))
        self._control = re.compile("|".join(map(re.escape, names)))
        self._end_token = re.compile(rf"\s*(?:{self._control.pattern})")

        question, answer = Sample([{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]).parts()
        asked, prompt = (self._render([_marked(question)], add_generation_prompt=each) for each in (False, True))
        self._cue = prompt.removeprefix(asked)  # Whatever follows it, the model must learn to write.
        _, _, after = self._render([_marked(question), _marked(answer)]).partition(_ANSWER_END)
        self._ends_turns = bool(self._end_token.match(after))

    def tokenise(self, sample: Sample) -> Tokens:
        text, answers, breaks = self._text(sample)
        bos = self._tokenizer.bos_token
        special = not (bos and text.startswith(bos))
        encoded = self._tokenizer(text, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
        tokens, eos = Tokens([], []), self._tokenizer.eos_token_id
        for token, span in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            if token != eos or not _overlaps(breaks, span):
                tokens.ids.append(token)
                tokens.supervised.append(token not in self.kinds and _overlaps(answers, span))
        kinds = [self.kinds[token] for token in tokens.ids if token in self.kinds]
        for kind, items in (("image", sample.images), ("audio", sample.audios)):
            if kinds.count(kind) != len(items):
                cause = f"It has {len(items)} {kind} items, but the model's chat template places {kinds.count(kind)}."
                raise OptimusError(f"{cause} Use a model that takes {kind} input in such a turn.")
        if not any(tokens.supervised[1:]):
            raise OptimusError("It has no assistant turn to learn from.")
        end = len(tokens.ids) - tokens.supervised[::-1].index(True)
        return Tokens(tokens.ids[:end], tokens.supervised[:end])

    def _render(self, messages: list[dict[str, Any]], **options: bool) -> str:
        try:
            return self._processor.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template raises whatever its author chose.
            raise OptimusError(f"The model's chat template refuses the conversation: {error}") from error

    def _text(self, sample: Sample) -> tuple[str, list[Span], list[Span]]:
        """The text to tokenise, its answers with their end tokens, and the tokens that break up literal ones."""
        messages = [_marked(message) for message in sample.parts()]
        text, *rest = _MARK.split(self._render(messages))
        eos, start, said = self._tokenizer.eos_token, None, 0
        answers: list[Span] = []
        breaks: list[Span] = []
        for mark, segment in zip(rest[::2], rest[1::2], strict=True):
            if mark == _ANSWER and start is None:
                cue = text.rfind(self._cue, said)
                start = len(text) if cue < 0 else cue + len(self._cue)
            if mark in (_PROMPT, _ANSWER):
                done = 0
                for literal in self._control.finditer(segment):  # With a token in its midst, it is read as text.
                    text, done = text + segment[done : literal.start() + 1] + eos, literal.start() + 1
                    breaks.append((len(text) - len(eos), len(text)))
                segment = segment[done:]
            elif mark == _ANSWER_END and start is not None:
                segment = segment if self._ends_turns else eos + segment  # or the model would never learn to stop
                end = self._end_token.match(segment)
                answers.append((start, len(text) + (end.end() if end else 0)))
                start = None
            said, text = len(text), text + segment
        if len(answers) != sum(message["role"] == "assistant" for message in messages):
            raise OptimusError("The model's chat template rewrites or leaves out one of its assistant turns.")
        return text, answers, breaks


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    """The message with marks around each text. White space stays outside them, where a template can trim it."""
    parts, answers = list(message["content"]), message["role"] == "assistant"
    if answers and parts[-1]["type"] != "text":
        parts.append({"type": "text", "text": ""})
    for index, part in enumerate(parts):
        if part["type"] == "text":
            text = _MARK.sub("", part["text"])
            core, end = text.strip(), _ANSWER_END if answers and index == len(parts) - 1 else _TEXT_END
            first = len(text) - len(text.lstrip())
            marked = f"{text[:first]}{_ANSWER if answers else _PROMPT}{core}{end}{text[first + len(core) :]}"
            parts[index] = {"type": "text", "text": marked}
    return {"role": message["role"], "content": parts}


def _overlaps(spans: list[Span], token: Span) -> bool:
    """Whether a token lies in a span. A tokenizer that trims offsets gives a lone space no width, at its end."""
    last = token[1] - 1
    index = bisect_right(spans, last, key=lambda span: span[0]) - 1
    return index >= 0 and min(token[0], last) < spans[index][1]
