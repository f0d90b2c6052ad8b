"""Every layout gives the same samples however its file was saved, and a bad row is named."""

import base64
import csv
import gzip
import io
import json
import multiprocessing
import os
import pickle
import re
import tarfile
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from optimus_lightning.data import Sample, limits, load_audio, load_image, manifest, read_manifest, text_files
from optimus_lightning.data.fields import FIELDS
from optimus_lightning.data.rows import parse_row
from optimus_lightning.errors import OptimusError

pytestmark = pytest.mark.timeout(60)

CAPTIONS = [("a.png", "Un café, s'il vous plaît"), ("b c.png", 'A "quoted"; word\nand a line'), ("c.png", "=1+1 ${x}")]
GOOD = {"query": "Q", "response": "A"}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def llava(*texts):
    return [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]


def text(words):
    return {"type": "text", "text": words}


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows=CAPTIONS, header=("file_name", "text"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def captioned(folder):
    return [Sample(chat("<image>", caption), [folder / name]) for name, caption in CAPTIONS]


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (3, 2), colour).save(file, "PNG")
    return file.getvalue()


def tar(*members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as shard:
        for name, content in members:
            data = content if isinstance(content, bytes) else content.encode()
            header = tarfile.TarInfo(name)
            header.size = len(data)
            shard.addfile(header, io.BytesIO(data))
    return file.getvalue()


def errors(path, **options):
    """Each row's message, or None."""
    rows, found = read_manifest(path, bad_rows="defer", **options), []
    for index in range(len(rows)):
        try:
            found.append(rows[index] and None)
        except OptimusError as error:
            found.append(str(error))
    return found


LAYOUTS = {  # a row, and its messages, images and audios
    "llava": ({"id": 1, "image": "a", "conversations": llava("<image>\nQ", "A")}, chat("<image>\nQ", "A"), "a", ""),
    "internvl": (
        {"id": "x", "image": ["a", "b"], "conversations": llava("<image>Q", "A", "<image>R", "B"), "width": [1, 2]},
        *(chat("<image>Q", "A", "<image>R", "B"), "ab", ""),
    ),
    "qwen-vl": ({"images": "a", "conversations": llava("Q<image>", "A")}, chat("Q<image>", "A"), "a", ""),
    "qwen-vl paths": ({"conversations": llava("1: <img>a</img>Q", "A")}, chat("1: <image>Q", "A"), "a", ""),
    "media lists": (
        {"messages": chat("<audio>Q<image>", "<image>A", system="S"), "images": ["a", "b"], "audios": ["c"]},
        *(chat("<audio>Q<image>", "<image>A", system="S"), "ab", "c"),
    ),
    "nulls": ({"messages": chat("Q", "A"), "image": None, "images": [], "video": None}, chat("Q", "A"), "", ""),
    "transformers": (
        {"messages": chat([{"type": "image", "path": "a"}, {"type": "audio", "audio": "c"}, text("Q")], [text("A")])},
        *(chat("<image><audio>Q", "A"), "a", "c"),
    ),
    "trl": (
        {"messages": chat([text("Q"), {"type": "image", "text": None, "index": 0}], "A"), "images": ["a"]},
        *(chat("Q<image>", "A"), "a", ""),
    ),
    "trl completion": (
        {"prompt": chat("Q"), "completion": chat("Q", "A")[1:], "image": "a"},
        *(chat("<image>Q", "A"), "a", ""),
    ),
    "trl text prompt": ({"prompt": "Q", "completion": chat("Q", "A")[1:]}, chat("Q", "A"), "", ""),
    "trl text completion": ({"prompt": chat("Q", system="S"), "completion": "A"}, chat("Q", "A", system="S"), "", ""),
    "trl tag in completion": (
        {"prompt": chat("Q"), "completion": chat("Q", "<image>A")[1:], "image": "a", "text": "U: Q B: <image>A"},
        *(chat("Q", "<image>A"), "a", ""),
    ),
    "weights of one": (
        {"messages": [turn | {"weight": at, "tool_calls": [], "images": []} for at, turn in enumerate(chat("Q", "A"))]},
        *(chat("Q", "A"), "", ""),
    ),
    "openai": (
        {"messages": chat([{"type": "image_url", "image_url": {"url": "a"}}, {"type": "image"}], "A"), "image": "b"},
        *(chat("<image><image>", "A"), "ab", ""),
    ),
    "alpaca": (
        {"instruction": "Q", "input": "I", "output": 4, "system": "S", "history": [["H", "G"]], "images": ["a"]},
        *(chat("<image>H", "G", "Q\nI", "4", system="S"), "a", ""),
    ),
    "query": ({"query": "Q", "response": "A", "input": "", "history": None}, chat("Q", "A"), "", ""),
    "two prompts": ({"instruction": "I", "question": "Q", "query": "Q", "answer": "A"}, chat("I\nQ", "A"), "", ""),
    "text asks": ({"text": "A or B?", "answer": "A", "image": "a"}, chat("<image>A or B?", "A"), "a", ""),
    "text asks too": ({"instruction": "I", "text": "A or B?", "answer": "A"}, chat("I\nA or B?", "A"), "", ""),
    "answer in the question": (
        {"question": "A or B?", "prompt": "Pick: A or B?", "answer": "A"},
        *(chat("A or B?\nPick: A or B?", "A"), "", ""),
    ),
    "text is the answer": ({"query": "Q", "response": "A", "text": "A"}, chat("Q", "A"), "", ""),
    "whole row again": (
        {"instruction": "Q", "output": "A", "prompt": "### Q\n### A", "text": "[Q] A"},
        *(chat("Q", "A"), "", ""),
    ),
    "picture and clip": (
        {"file_name": "a.png", "audio_file_name": "c", "text": "A"},
        *(chat("<image><audio>", "A"), ["a.png"], "c"),
    ),
    "clip and picture": (
        {"file_name": "c.wav", "image": "a", "text": "A"},
        *(chat("<image><audio>", "A"), "a", ["c.wav"]),
    ),
    "name as a label": ({"file_name": "take 1", "audio": "c", "text": "A"}, chat("<audio>", "A"), "", "c"),
    "other tag in a caption": ({"file_name": "a", "text": "An <audio>"}, chat("<image>", "An <audio>"), "a", ""),
    "caption": ({"file_name": "a", "text": "A", "title": "T"}, chat("<image>", "A"), "a", ""),
    "open_clip": ({"filepath": "a", "title": "A"}, chat("<image>", "A"), "a", ""),
    "clip": ({"file_name": "c.WAV", "caption": "A"}, chat("<audio>", "A"), "", ["c.WAV"]),
    "no tag": (
        {"messages": chat("Q", "A", "R", "B", system="S"), "images": ["a", "b"]},
        *(chat("<image><image>Q", "A", "R", "B", system="S"), "ab", ""),
    ),
    "problem": ({"problem": "Q", "solution": "A", "img_path": "a"}, chat("<image>Q", "A"), "a", ""),
    "choices": ({"question": "Q", "choices": ["x", "y"], "answer": 1}, chat("Q\nA. x\nB. y", "B"), "", ""),
    "pairs": ({"texts": [{"user": "Q", "assistant": "A"}], "system_prompt": "S"}, chat("Q", "A", system="S"), "", ""),
    "reasoning": (GOOD | {"reasoning": "R", "label": True}, chat("Q", "<think>\nR\n</think>\n\nA"), "", ""),
    "preference": ({"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B")}, chat("Q", "A"), "", ""),
    "literal tag": ({"messages": chat("Q", "Use <audio>.")}, chat("Q", "Use <audio>."), "", ""),
}
ROWS = [row for row, *_ in LAYOUTS.values()]


def expected(folder):
    return [
        Sample(messages, [folder / name for name in images], [folder / name for name in audios])
        for _, messages, images, audios in LAYOUTS.values()
    ]


@pytest.mark.parametrize(
    "content",
    [
        lines(*ROWS),
        "\ufeff\r\n" + lines(*ROWS).replace("\n", "\r\n \r\n").rstrip(),
        lines(*ROWS[:3]) + "\ufeff" + lines(*ROWS[3:]),
        lines(*ROWS).replace("\n", ",\n"),
        lines(*ROWS).encode("utf-16"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2).encode("utf-16-be"),
        json.dumps(ROWS, indent=0).encode("utf-8-sig"),
        "[\n" + lines(*ROWS).replace("\n", ",\n") + "]",
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
        json.dumps({"version": 1, "data": ROWS}, indent=1),
        '{"name": "x",\n "data": [\n  ' + ",\n  ".join(map(json.dumps, ROWS)) + "\n ]\n}",
        '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
    ],
    ids=range(13),
)
def test_one_file_mixes_all_layouts_whatever_its_extension(tmp_path, content):
    assert list(read_manifest(write(tmp_path / "data.csv", content))) == expected(tmp_path)


@pytest.mark.parametrize("chunk", [64, 65, 77, 200])
def test_an_array_is_read_in_chunks_that_end_anywhere(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(text_files, "_CHUNK", chunk)
    rows = [row | {"note": "é😀" * number, "score": -1.5e-3} for number, row in enumerate(ROWS)]
    path = write(tmp_path / "data.json", json.dumps(rows, ensure_ascii=chunk % 2))
    assert list(read_manifest(path)) == expected(tmp_path)


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table", "lines", "csv", "tsv", "nan"])
def test_pandas_saves_the_same_samples(tmp_path, orient):
    frame, path = pd.DataFrame(ROWS, dtype=object), tmp_path / "data"
    if orient in ("csv", "tsv"):
        frame.to_csv(path, **({"sep": "\t", "index": False} if orient == "tsv" else {}))
    elif orient == "nan":
        write(path, lines(*frame.to_dict("records")))
    else:
        frame.to_json(path, **({"orient": "records", "lines": True} if orient == "lines" else {"orient": orient}))
    rows = read_manifest(path, bad_rows="defer")
    assert len(rows) == len(ROWS)
    for index, (layout, wanted) in enumerate(zip(LAYOUTS, expected(tmp_path), strict=True)):
        if layout == "open_clip" and orient in ("csv", "tsv"):  # A table cannot tell a missing caption from a blank.
            with pytest.raises(OptimusError, match="is empty"):
                rows[index]
        else:
            assert rows[index] == wanted


def test_only_lists_of_messages_are_parsed_in_prompts_and_completions(tmp_path):
    texts = ["[1, 2]", "[a] or [b]", '[{"name": "Al", "role": "user"}]', str(chat("Q")) + " means?"]
    cells = [(json.dumps(chat("Q")), str(np.array(chat("Q", "A", "R", "B")[1:]))), *((each, each) for each in texts)]
    path = write(tmp_path / "data", table([*cells, ("Q", "[{'role': 'assistant', 'con]")], ("prompt", "completion")))
    rows = read_manifest(path, bad_rows="skip")
    assert [sample.messages for sample in rows] == [chat("Q", "A", "R", "B"), *(chat(each, each) for each in texts)]
    assert len(rows.skipped) == 1 and "row 7: Its prompt or completion is neither a JSON list" in rows.skipped[0]


def test_numpy_arrays_in_cells_are_lists(tmp_path):
    parts = np.array([{"type": "image", "text": None}, {"type": "image"}, text("it's array(nan) 'a' 'b'")])
    images = np.array(["a.png", "b.png"])
    pd.DataFrame({"messages": [np.array(chat(parts, "A"))], "images": [images]}).to_csv(tmp_path / "data")
    wanted = Sample(chat("<image><image>it's array(nan) 'a' 'b'", "A"), [tmp_path / name for name in images])
    assert list(read_manifest(tmp_path / "data")) == [wanted]


TABLES = {
    "clean": table(),
    "excel": table(lineterminator="\r\n").encode("utf-8-sig"),
    "quoted": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "old mac": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "unicode text": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "semicolons": table(delimiter=";"),
    "bars": table(delimiter="|"),
    "sep line": "sep=:\n" + table(delimiter=":"),
    "header case": table(header=(" File Name", "CAPTION ")),
    "title": 'Messages,\n[Draft] "My photos, 2024\n,\n' + table(),
    "blank rows": "\n" + table([(), CAPTIONS[0], ("", ""), (" ",), *CAPTIONS[1:], ()]),
    "index": table([(number, *row, "") for number, row in enumerate(CAPTIONS)], ("", "filepath", "title", "")),
    "joined": table(CAPTIONS[:1]) + "\ufeff" + table(CAPTIONS[1:]),
    "spaces": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "nan": table([(*row, "NaN") for row in CAPTIONS], ("image", "text", "audio")),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_the_same_samples_however_it_was_saved(tmp_path, kind):
    assert list(read_manifest(write(tmp_path / "data.json", TABLES[kind]))) == captioned(tmp_path)


def test_a_table_may_ask_in_its_text_column(tmp_path):
    assert list(read_manifest(write(tmp_path / "data", "text,answer\nQ,A\n"))) == [Sample(chat("Q", "A"))]


def test_cells_stay_text(tmp_path):
    cells = ["None", "007", '{"a": 1}', "['a']", '"Hi," she said', "x" * 200_000]
    path = write(tmp_path / "data", "image\ttext\n" + "".join(f"[1] a.png\t{cell}\n" for cell in cells))
    assert list(read_manifest(path)) == [Sample(chat("<image>", cell), [tmp_path / "[1] a.png"]) for cell in cells]


def test_a_legacy_encoding_is_named_and_never_guessed(tmp_path):
    path = write(tmp_path / "data.csv", table().encode("cp1252"))
    with pytest.raises(
        OptimusError, match=r"data.csv cannot be read: It is not UTF-8 text, near .*caf.* encoding=cp1252"
    ):
        read_manifest(path)
    assert list(read_manifest(path, encoding="cp1252")) == captioned(tmp_path)
    assert list(read_manifest(write(path, table().encode("utf-16")), encoding="cp1252")) == captioned(tmp_path)


def test_media_paths_start_at_the_file_or_at_media_root(tmp_path, monkeypatch):
    names = ["a.png", "sub\\b.png", "/abs/c.png", "file:///abs/d%20e.png"]
    write(tmp_path / "set/data.jsonl", lines({"images": names, "text": "A"}))
    monkeypatch.chdir(tmp_path)
    beside, rooted = read_manifest("set/data.jsonl"), read_manifest("set/data.jsonl", media_root=".")
    monkeypatch.chdir("/")
    for rows, root in ((beside, tmp_path / "set"), (rooted, tmp_path)):
        assert rows[0].images == [root / "a.png", root / "sub/b.png", Path("/abs/c.png"), Path("/abs/d e.png")]
    with pytest.raises(OptimusError, match=re.escape(f"{tmp_path}/set/a.png cannot be read: No such file")):
        load_image(beside[0].images[0])


def test_media_paths_start_at_the_working_folder_only_if_none_is_beside_the_file(tmp_path, monkeypatch):
    path = write(tmp_path / "set/data.jsonl", lines(*({"image": name, "text": "A"} for name in ("set/a.png", "b.png"))))
    write(tmp_path / "set/a.png", b"x")
    monkeypatch.chdir(tmp_path)
    assert [sample.images for sample in read_manifest(path)] == [[tmp_path / "set/a.png"], [tmp_path / "b.png"]]
    write(tmp_path / "set/b.png", b"x")
    assert read_manifest(path)[0].images == [tmp_path / "set/set/a.png"]


@pytest.mark.parametrize("values", [np.int16([16384]), [16384], np.int32([2**30]), [2**30], np.uint8([192]), [0.5]])
def test_decoded_audio_of_whole_numbers_is_scaled(values):
    sample = parse_row({"audio": {"array": values, "sampling_rate": 8000}, "text": "A"}, None, "here")
    assert load_audio(sample.audios[0], 8000).tolist() == [0.5]


def test_a_sample_has_keys_and_typed_parts():
    sample = parse_row({"messages": chat("Q<image>R<audio>", ""), "image": "/a"}, None, "here")
    assert dict(sample).items() >= {"messages": sample.messages, "images": [Path("/a")], "origin": "here"}.items()
    assert sample.parts() == chat([text("Q"), {"type": "image"}, text("R<audio>")], [text("")])
    assert Sample(chat("<image>", "<audio>")).parts() == chat([text("<image>")], [text("<audio>")])


def test_media_may_be_in_the_row(tmp_path):
    encoded = base64.b64encode(png("red")).decode()
    images = [
        Image.new("RGB", (3, 2), "red"),
        {"bytes": png("red"), "path": "gone.png"},
        {"bytes": None, "path": write(tmp_path / "a.png", png("red")).name},
        {"url": f"data:image/png;base64,{encoded}"},
        encoded,
    ]
    audio = {"array": np.full((2, 80), 0.5), "sampling_rate": 8000, "path": None}
    sample = pickle.loads(pickle.dumps(parse_row({"images": images, "audio": audio, "text": "A"}, tmp_path, "here")))
    assert [load_image(image).getpixel((0, 0)) for image in sample.images] == [(255, 0, 0)] * 5
    assert load_audio(sample.audios[0], 8000).tolist() == [0.5] * 80


BAD_ROWS = [
    ({"messages": chat("<image><image>", "A"), "image": "a"}, "2 <image> tags but 1 image"),
    ({"messages": chat("<audio>", "A"), "audios": ["a", "b"]}, "1 <audio> tag but 2 audios"),
    ({"messages": chat([{"type": "image"}], "A")}, "1 image part without a file, but 0 images"),
    ({"messages": chat([{"type": "file"}], "A")}, "type 'file'"),
    ({"messages": [{"role": "narrator", "content": "x"}]}, "Message 1 has the role 'narrator'"),
    ({"messages": chat("Q", None)}, "Message 2 has no content"),
    ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{"id": 1}]}]}, "Message 1 has a tool call"),
    ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "weight": 0.5}]}, "Message 2 has the weight 0.5"),
    (GOOD | {"choices": ["x", "y"], "response": 2}, "its 2 choices count from 0"),
    (GOOD | {"choices": [1, 0], "response": 0}, "may be a choice or the number of another"),
    (GOOD | {"choices": ["x", "y"], "response": -1}, "its 2 choices count from 0"),
    (GOOD | {"A": "x", "B": None, "C": "z", "response": "B"}, "Its answer is B, but its choices are A, C"),
    (GOOD | {"response": {"text": "cat", "total": 2}}, "where text belongs"),
    (
        {"messages": [{"role": "tool_call", "content": {"name": "f", "kwargs": {"a": 1}}}]},
        "a tool call with ['kwargs']",
    ),
    (GOOD | {"tools": "zoom"}, "tools must be a list of JSON schemas"),
    ({"messages": [{"role": "user", "content": "Q", "images": ["a"]}]}, "Message 1 has media beside its content"),
    ({"conversations": [{"from": "human", "value": "Q", "audio": "c"}]}, "Message 1 has media beside its content"),
    ({"file_name": "a", "text": "An <image> of a cat"}, "caption holds <image>"),
    (GOOD | {"response": "An <audio> tag", "audio": "c"}, "caption holds <audio>"),
    (GOOD | {"history": [["H", "<image>"]], "image": "a"}, "caption holds <image>"),
    ({"prompt": chat("Q"), "question": "R", "completion": "A"}, "The prompt must be text"),
    ({"file_name": "a", "caption": "", "title": "IMG_001"}, "caption is empty"),
    ({"file_name": "a", "text": "Q", "answer": ""}, "answer is empty"),
    ({"messages": "Q"}, "must be a list of messages"),
    ({"messages": []}, "messages is empty"),
    ({"messages": chat([text(None)], "A")}, "A text part has no text"),
    ({"instruction": "Q", "output": "", "text": "### Instruction: Q"}, "output is empty"),
    ({"file_name": "a", "text": " "}, "text is empty"),
    ({"file_name": None, "text": "A"}, "file_name is empty"),
    ({"image": "a", "caption": ["A", "B"]}, "2 answers or captions"),
    ({"image": 3, "text": "A"}, "must be a path, not 3"),
    ({"image": "a" * 5000, "text": "A"}, "is not a path"),
    ({"image": "data:;base64,a", "text": "A"}, "not valid base64"),
    ({"image": "http://127.0.0.1/a.png", "text": "A"}, "allow_urls=true"),
    ({"image": "s3://bucket/a.png", "text": "A"}, "cannot be fetched"),
    (GOOD | {"history": ["H"]}, "Message 1 must be an object"),
    (GOOD | {"query": "\ud83d"}, "half of a character"),
    (GOOD | {"extra": json.loads("[" * 64 + "]" * 64)}, "limit of 64 levels"),
    ({"photo": "a", "\x1b[2Jlabel": "A"}, "Its fields are: \\x1b[2jlabel, photo"),
    (["a", "A"], "must be an object with named fields"),
]


@pytest.mark.parametrize("as_array", [False, True])
def test_each_bad_row_is_named_with_its_cause(tmp_path, as_array):
    rows = [GOOD, *(row for row, _ in BAD_ROWS), GOOD | {"extra": json.loads("[" * 63 + "]" * 63)}]
    path = write(tmp_path / "data", json.dumps(rows) if as_array else "\n".join(map(json.dumps, rows)))
    first, *found, last = errors(path)
    assert first is last is None
    for number, (message, (_, words)) in enumerate(zip(found, BAD_ROWS, strict=True), 2):
        assert message.startswith(f"{path}, row {number}: ") and words in message


DAMAGED_SHARD = " cannot be read: The shard is damaged or cut short at row"
BAD_FILES = [
    ("", " has no rows"),
    ("[]", " has no rows"),
    ("file_name,text\n\n", " has no rows"),
    ("photo,label\na,b\n", ", row 2: .*file_name and text.*{photo:image,label:answer}"),
    ("Just some words\n", " cannot be read: It is neither JSON nor a table"),
    ("Title\ntext,image,Text\n", " cannot be read: Its header, in row 2, has two columns named text"),
    ('image,text\na,"b\nc"\n\nd,e, f\n', ", row 4: It has 3 cells, but the header has 2"),
    ('image,text\na,b\nc,"d\ne,f\ng,"h"\n', " cannot be read: A quote opens in row 3"),
    ('image\ttext\na\t"b\nc\td"\n', ", row 2: Its quotes join lines that look like rows"),
    ('image,text\na,"b" c\n', ", row 2: Its quotes do not match"),
    ("images,text\n[a b],c\n", ", row 2: Its images is neither a JSON list nor a Python list"),
    ("images,text\n" + "[" * 10_000 + "]" * 10_000 + ",c\n", ", row 2: .*64 levels"),
    ("images,text\n[" + "'a' " * 300_000 + "],c\n", ", row 2: .*over 1,048,576 characters"),
    (lines(GOOD) + "\n{'query': 1}\n", ", row 3: It is not valid JSON"),
    ('{"query": "Q",\n' + lines(GOOD), ", row 1: It is not valid JSON"),
    ("# comment\n" + lines(GOOD), ", row 1: It is not valid JSON"),
    (lines([1], GOOD), ", row 1: A row must be an object"),
    (json.dumps([GOOD, GOOD])[:-5], " cannot be read: Row 2 is damaged. It is not valid JSON"),
    (json.dumps([GOOD, GOOD])[:-1], " cannot be read: It is cut short before row 3"),
    ("[" * 100_000, " cannot be read: Row 1 .*64 levels"),
    (lines(GOOD) + '{"a":' * 100_000, ", row 2: .*64 levels"),
    ('{"id": ' + "1" * 5000 + "}", ", row 1: .*too many digits"),
    (lines(GOOD).encode("utf-16")[:-1], " cannot be read: It is not UTF-16-LE text"),
    (gzip.compress(b"{}")[:-9], " cannot be read: Compressed file ended"),
    (b"PK\x03\x04", " cannot be read: It is a spreadsheet"),
    (b"PAR1", " cannot be read: .*Parquet"),
    (png("red"), " cannot be read: It is a picture"),
    (tar(("a.txt", "A"), ("a.png", b"x"), ("b.png", b"x" * 2000))[:3000], f"{DAMAGED_SHARD} 2"),
    (tar(("a.txt", "A"), ("a.png", b"x"), ("b.png", b"x"))[:2100], f"{DAMAGED_SHARD} 1"),
    (tar(("a.png", b"x")), r", row 1 \(a.png\): It has no .txt or .json"),
    (tar(("a.xyz", b"x"), ("a.txt", "A")), r", row 1 \(a.txt\): It has no picture or clip"),
    ("file_name,caption,title\na,,IMG_001\n", ", row 2: Its caption is empty"),
    (tar(("a.1.txt", "A"), ("a.2.txt", "B")), ", row 1 .*Both a.1.txt and a.2.txt"),
]


@pytest.mark.parametrize(("content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_refused_on_opening(tmp_path, content, message):
    with pytest.raises(OptimusError, match="^" + re.escape(str(tmp_path / "data")) + message):
        read_manifest(write(tmp_path / "data", content))


@pytest.mark.parametrize("form", ["lines", "array", "table", "shard"])
def test_a_row_past_the_size_limit_is_refused(tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    monkeypatch.setattr(text_files, "_CHUNK", 100)
    rows = [GOOD, GOOD | {"response": "x" * 5000}]
    content = {
        "lines": lines(*rows),
        "array": json.dumps(rows),
        "table": 'query,response\nQ,"' + "x\n" * 5000,
        "shard": tar(*((f"{number}.json", json.dumps(row)) for number, row in enumerate(rows))),
    }[form]
    with pytest.raises(OptimusError, match=r"data(, row| cannot be read: Row) 2.* longer than the limit of 1,000"):
        read_manifest(write(tmp_path / "data", content))


def test_bad_paths_and_options_are_refused(tmp_path):
    path = write(tmp_path / "data", lines(GOOD))
    os.mkfifo(tmp_path / "pipe")
    for name, options, message in [
        (tmp_path / "gone", {}, "gone cannot be read: No such file"),
        (tmp_path / "pipe", {}, "pipe cannot be read: It is not a regular file"),
        (tmp_path / "*.tar", {}, "No file matches"),
        (tmp_path / "{0..99999999999}.tar", {}, "limit of 1,000,000 names"),
        ("memory://gone.jsonl", {}, "gone.jsonl cannot be read: No such file"),
        ("gone/train.jsonl", {}, "train.jsonl cannot be read: No such file"),
        ([], {}, "path must be"),
        ("", {}, "is not a path"),
        (3, {}, "path must be"),
        (path, {"media_root": tmp_path / "gone"}, "media_root must be a folder"),
        (path, {"encoding": "hex"}, "encoding must name"),
        (path, {"allow_urls": "false"}, "allow_urls must be"),
        (path, {"allow_urls": 1}, "allow_urls must be"),
        (path, {"bad_rows": "ignore"}, "bad_rows takes"),
    ]:
        with pytest.raises(OptimusError, match=message):
            read_manifest(name, **options)


def test_bad_rows_are_skipped_and_counted_on_request(tmp_path, monkeypatch):
    path = write(tmp_path / "data", lines(GOOD, {"image": "gone.png", "text": "A"}, {}, GOOD))
    rows = read_manifest(path, bad_rows="skip")
    assert [sample.origin for sample in rows] == [f"{path}, row 1", f"{path}, row 4"]
    assert [message.split(": ")[0] for message in rows.skipped] == [f"{path}, row 2", f"{path}, row 3"]
    monkeypatch.setattr(manifest, "_CHECKED_ON_OPENING", 2)
    rows = read_manifest(path)
    with pytest.raises(OptimusError, match="row 3"):
        list(rows)
    with pytest.raises(OptimusError, match="Every row is bad"):
        read_manifest(write(path, "{}"), bad_rows="skip")


def test_a_manifest_survives_pickling_and_forking_and_edits(tmp_path):
    paths = [write(tmp_path / "a", table()), write(tmp_path / "b", lines(GOOD, GOOD))]
    rows = read_manifest([*paths, write(tmp_path / "c", tar(("a.txt", "A"), ("a.png", b"x")))])
    assert pickle.loads(pickle.dumps(rows))[:] == list(rows) and rows[-6] == rows[np.int64(0)]
    here, there = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: there.send(list(rows)))
    child.start()
    assert list(rows) == here.recv()
    child.join()
    write(paths[1], lines(GOOD, GOOD | {"response": "B"}, GOOD))
    write(tmp_path / "c", b"")
    assert rows[4].messages == chat("Q", "A") and read_manifest(paths[1])[1].messages == chat("Q", "B")
    with pytest.raises(OptimusError, match="has changed since it was opened"):
        rows[5]


@pytest.mark.parametrize("name", ["metadata.jsonl", "Metadata.CSV", "captions.tsv", "list.json", "train/metadata.csv"])
def test_a_folder_is_read_through_its_table(tmp_path, name):
    content = lines(*({"file_name": file, "text": words} for file, words in CAPTIONS)) if "json" in name else table()
    write(tmp_path / "._metadata.csv", b"\0")
    path = write(tmp_path / name, content)
    assert list(read_manifest(tmp_path)) == captioned(path.parent)


@pytest.mark.parametrize("name", ["train.json", "info.csv", "data/train.parquet", "train/data.arrow"])
def test_files_about_a_folder_are_passed_over_for_its_table(tmp_path, name):
    for other in ("config.json", "dataset_infos.json", "dataset_dict.json", "classes.csv", "cache-1f.arrow"):
        write(tmp_path / other, "{}")
    frame, path = pd.DataFrame([GOOD]), write(tmp_path / name, "")
    getattr(frame, f"to_{path.suffix[1:].replace('arrow', 'feather')}")(path)
    assert list(read_manifest(tmp_path)) == [Sample(chat("Q", "A"))]


def test_a_folder_may_have_a_caption_beside_each_picture(tmp_path):
    for name, caption in CAPTIONS:
        write(write(tmp_path / name, b"x").with_suffix(".txt"), f"{caption}\r\n".encode("utf-8-sig"))
    write(tmp_path / "README.txt", "Not a sample")
    assert list(read_manifest(tmp_path)) == captioned(tmp_path)
    write(tmp_path / "d.png", b"x")
    assert errors(tmp_path)[3] == f"{tmp_path}, row 4 (d.png): It has no .txt or .json file of the same name."


@pytest.mark.parametrize(("suffix", "caption", "other"), [(".txt", "A", "x.json"), (".json", '{"text": "A"}', "x.txt")])
def test_a_caption_without_media_is_a_bad_row(tmp_path, suffix, caption, other):
    pictures = [write(tmp_path / name, b"x") for name in ("a.jpg", "b.jfif", "c.HEIC", "notes.png")]
    for name in ("a", "b", "c", "d", "notebook", "notes", "notes_01", "README", "readme.en", "LICENSE-MIT"):
        write(tmp_path / f"{name}{suffix}", caption)
    write(tmp_path / other, "{}")
    rows = read_manifest(tmp_path, bad_rows="skip")
    assert list(rows) == [Sample(chat("<image>", "A"), [path]) for path in pictures]
    for message, name in zip(rows.skipped, ("4 (d", "5 (notebook", "7 (notes_01"), strict=True):
        assert message.startswith(f"{tmp_path}, row {name}{suffix}): It has no picture or clip of the same name")


def test_a_folder_without_one_clear_table_is_refused(tmp_path):
    with pytest.raises(OptimusError, match="has no samples"):
        read_manifest(tmp_path)
    for split in ("train", "test"):
        write(tmp_path / split / "metadata.csv", table())
    with pytest.raises(OptimusError, match=r"test/metadata\.csv, train/metadata\.csv\. Name one"):
        read_manifest(tmp_path)


def test_webdataset_shards_are_named_by_list_glob_braces_or_folder(tmp_path):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "s-%03d.tar"), maxcount=2, verbose=0) as writer:
        for number in range(5):
            words = (
                {"txt": f"é{number}", "json": {"caption": "old"}} if number % 2 else {"json": {"text": f"é{number}"}}
            )
            writer.write({"__key__": f"set.v1/{number}", "png": png((number, 0, 0)), **words})
    for path in (tmp_path, tmp_path / "s-*.tar", tmp_path / "s-{000..002}.tar", sorted(tmp_path.iterdir())):
        rows = read_manifest(path)
        assert [sample.messages for sample in rows] == [chat("<image>", f"é{number}") for number in range(5)]
        assert [load_image(sample.images[0]).getpixel((0, 0))[0] for sample in rows] == list(range(5))
    with pytest.raises(OptimusError, match=r"s-003\.tar cannot be read"):
        read_manifest(tmp_path / "s-{000..003}.tar")


def test_a_shard_may_be_unsorted_and_name_its_own_files(tmp_path):
    shard = tar(
        *((f"./{name}.png", b"x") for name in ("a.10", "b.0", "a.2", "b.1", "c", "._a")),
        ("./a.json", json.dumps({"conversations": llava("Q", "A"), "image": "elsewhere/a.png"})),
        ("./b.json", json.dumps({"messages": chat("Q", "A"), "images": ["b.1.png", "0.png"]})),
        ("./c.json", json.dumps(chat([{"type": "image", "image": "c.png"}], "c.png"))),
        *(("./d.flac", b"x"), ("./d.txt", "A")) * 2,
    )
    found = [[each.name[2:] for each in row.images + row.audios] for row in read_manifest(write(tmp_path / "s", shard))]
    assert found == [["a.2.png", "a.10.png"], ["b.1.png", "b.0.png"], ["c.png"], ["d.flac"], ["d.flac"]]


WORDS = st.sampled_from(
    [*sorted(FIELDS), "role", "content", "type", "user", "gpt", "<image>", "data", "columns", "array", "bytes", "url"]
)
VALUES = st.recursive(
    WORDS | st.sampled_from([None, True, 0, 1.5, float("nan"), "", "~x", "data:,", "\0", "\ud800", "\x1b[2J", "a\\b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)
SEEDS = [
    *(each.encode() if isinstance(each, str) else each for each in TABLES.values()),
    *(each.encode() for each in (lines(*ROWS), json.dumps(ROWS), pd.DataFrame(ROWS).to_csv())),
    pd.DataFrame(ROWS).to_json().encode(),
    tar(("a.png", b"x"), ("a.json", json.dumps(ROWS[0])), ("é" * 60 + ".txt", "A"))[:5120],
]
PIECES = st.sampled_from([bytes([byte]) for byte in b"\"'\\,;\t\r\n[]{}\0\x1b\xff\xd8 0-"] + [b""])


def assert_read_or_named(path):
    try:
        found = errors(path)
    except OptimusError as error:
        assert re.match(re.escape(str(path)) + r"(, row \d+: | has no rows| cannot be read)", str(error))
        assert not re.search("[\0-\x1f]", str(error))
        return
    for message in filter(None, found):
        assert re.match(re.escape(str(path)) + r", row \d+", message) and not re.search("[\0-\x1f]", message)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "data"


@settings(max_examples=300)
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 1, 9, 9999]), PIECES)))
def test_a_damaged_file_is_read_or_named(scratch, content, edits):
    for place, removed, piece in edits:
        at = int(place * len(content))
        content = content[:at] + piece + content[at + removed :]
    assert_read_or_named(write(scratch, content))


@settings(max_examples=50)
@given(VALUES, st.integers().map(Random))
def test_any_value_anywhere_in_a_row_is_read_or_named(scratch, value, random):
    def planted(inside):
        if not isinstance(inside, dict | list) or not inside or random.random() < 0.15:
            return value
        copy, key = inside.copy(), random.choice(list(inside) if isinstance(inside, dict) else range(len(inside)))
        copy[key] = planted(inside[key])
        return copy

    rows = [json.dumps(planted(row)) for row in ROWS]
    shard = tar(*(each for at, row in enumerate(rows) for each in ((f"{at}.json", row), (f"{at}.png", b"x"))))
    for content in ("\n".join(rows), json.dumps(value), shard):
        assert_read_or_named(write(scratch, content))


@settings(max_examples=25)
@given(st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=9), min_size=1))
def test_any_caption_comes_back_from_every_format(scratch, captions):
    rows = [{"image": "a", "text": f"({caption})"} for caption in captions]
    forms = [table([row.values() for row in rows], rows[0], delimiter=each, lineterminator="\r\n") for each in ",;\t"]
    for content in (*forms, forms[2].encode("utf-16"), lines(*rows), json.dumps(rows, ensure_ascii=False)):
        found = [sample.messages[1]["content"] for sample in read_manifest(write(scratch, content))]
        assert found == [row["text"] for row in rows]
