"""What each layout puts into the tokens and the labels, and which fields stop the run."""

import base64
import functools
import json
import re
import shlex
from itertools import groupby

import numpy as np
import pytest
import torch
from PIL import Image
from support import chats
from support.chats import END, chat
from test_manifests import tar

from optimus_lightning.cli.arguments import rewritten
from optimus_lightning.data import load_video, read_manifest
from optimus_lightning.data.processors import load_processor
from optimus_lightning.data.rows import parse_row
from optimus_lightning.errors import OptimusError

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:Skipped")]

# Like those of Qwen3 and later, it has tools, and drops the think blocks before the user's last turn.
THINKING = """
{%- macro said(m) %}{% for part in m.content %}
    {{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
{%- endfor %}{% endmacro %}
{%- if tools %}<|start|>system\nTools: {{ tools | tojson }}<|end|>\n{% endif %}
{%- for m in messages %}<|start|>{{ m.role }}\n{% set thought, _, text = said(m).rpartition('</think>') %}
    {%- if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}
        {{- '<think>\\n' + thought.rpartition('<think>')[2] | trim + '\\n</think>\\n\\n' }}
    {%- endif %}{{ text | trim }}
    {%- for call in m.tool_calls %}call {{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}
    {{- '<|end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}"""
TOOL = {"type": "function", "function": {"name": "zoom", "description": "Stop at <|end|>"}}
CALL = {"name": "zoom", "arguments": {"by": 2}}
QA = {"question": "Q", "answer": "A"}


@functools.cache
def processor(kind="Qwen2_5_VL", template=None):
    return chats.qwen_processor(kind, template)


def batch_of(source, using=None, **options):
    rows = [source] if isinstance(source, dict) else source
    (batch,) = chats.data(chats.folder(), "", rows, processor=using or processor(), **options).train_dataloader()
    return batch


def shown(source, using=None, **options):
    """The sample's tokens as short text, with the trained ones in «»."""
    batch = batch_of(source, using, **options)
    runs = groupby(
        zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True), lambda x: x[1] == x[0]
    )
    text = "".join(("«{}»" if on else "{}").format(processor().decode([x for x, _ in run])) for on, run in runs)
    text = re.sub(r"<\|vision_start\|>(<\|(image|video)_pad\|>)+<\|vision_end\|>", r"[\2]", text)
    return re.sub(r"\n?<\|start\|>(\w)\w+\n", r" \1:", text).replace(END, "|").strip()


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def corrected(**flag):
    return [turn("user", "Q"), turn("assistant", "Wrong", **flag), turn("user", "R"), turn("assistant", "A")]


FLAGS = {"loss": False, "loss_scale": 0.0, "loss_weight": 0.0, "weight": 0, "train": "false", "masked": True}
FLAGS |= {"trainable": False}
ONLY_THE_LAST = "u:Q| a:Wrong| u:R| a:«A|»"
THOUGHT = "u:Q| a:«<think>\nT\n</think>\n\nA|»"
CASES = {
    **{f"{name}={value}": ({"messages": corrected(**{name: value})}, ONLY_THE_LAST) for name, value in FLAGS.items()},
    "weight=1": ({"messages": corrected(weight=1)}, "u:Q| a:«Wrong|» u:R| a:«A|»"),
    "prompt with a history": ({"prompt": corrected()[:3], "completion": corrected()[3:]}, ONLY_THE_LAST),
    "chosen": ({"conversations": corrected()[:3], "chosen": corrected()[3], "rejected": "B"}, ONLY_THE_LAST),
    "rejected_response": (chat("Q", "A", rejected_response="B"), "u:Q| a:«A|»"),
    "problem": ({"problem": "<image>Q", "answer": "1", "images": ["0.png"]}, "u:[image]Q| a:«1|»"),
    "img_path": (QA | {"img_path": "0.png"}, "u:[image]Q| a:«A|»"),
    "choices": (QA | {"choices": ["x", "y"], "answer": 1}, "u:Q\nA. x\nB. y| a:«B|»"),
    "options": (QA | {"options": ["(A) x", "(B) y"], "answer": "B"}, "u:Q\n(A) x\n(B) y| a:«B|»"),
    "choices in columns": (QA | {"A": "x", "B": "y", "C": None}, "u:Q\nA. x\nB. y| a:«A|»"),
    "an empty column": (QA | {"A": "x", "B": "", "C": "z", "answer": "C"}, "u:Q\nA. x\nC. z| a:«C|»"),
    "its number": (QA | {"A": "x", "B": None, "C": "z", "answer": 2}, "u:Q\nA. x\nC. z| a:«C|»"),
    "padded choices": (QA | {"choices": ["x", "y", None]}, "u:Q\nA. x\nB. y| a:«A|»"),
    "choices in the question": (QA | {"question": "A. x B. y", "choices": ["x", "y"]}, "u:A. x B. y| a:«A|»"),
    "negative choices": (QA | {"choices": ["-1.0", "2"], "answer": "-1"}, "u:Q\nA. -1.0\nB. 2| a:«-1|»"),
    "a split and a copy": (QA | {"is_train": False, "multiple_choice_answer": "A"}, "u:Q| a:«A|»"),
    "ARC": (QA | {"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answer": "1"}, "u:Q\n1. x\n2. y| a:«1|»"),
    "chosen repeats the prompt": ({"prompt": corrected()[:3], "chosen": corrected(), "rejected": "B"}, ONLY_THE_LAST),
    "a file in the prompt": ({"query": "<img>0.png</img>Q", "response": "A"}, "u:[image]Q| a:«A|»"),
    "other markup": (chat("<img>x</img>", "A"), "u:<img>x</img>| a:«A|»"),
    "system_prompt": (QA | {"system_prompt": "S"}, "s:S| u:Q| a:«A|»"),
    "reasoning_content": ({"messages": [turn("user", "Q"), turn("assistant", "A", reasoning_content="T")]}, THOUGHT),
    "reasoning part": (chat("Q", [{"type": "reasoning", "value": "T"}, {"type": "text", "value": "A"}]), THOUGHT),
    "pairs": ({"system": "S", "conversation": [{"human": "Q", "assistant": "A"}]}, "s:S| u:Q| a:«A|»"),
    "cauldron": (
        {"images": ["0.png"], "texts": [{"user": "Q", "assistant": "A", "source": "x"}]},
        "u:[image]Q| a:«A|»",
    ),
    "frames": (chat("<video>Q", "A", videos=[["0.png", "1.png"]]), "u:[video]Q| a:«A|»"),
    "frames in one list": (chat("Q", "A", video=["0.png", "1.png"]), "u:[video]Q| a:«A|»"),
    "video under an image tag": (chat("Q<image>", "A", video="0.mp4"), "u:Q[video]| a:«A|»"),
    "video part": (chat([{"type": "video", "video": "0.mp4"}, "Q"], "A"), "u:[video]Q| a:«A|»"),
}


@pytest.mark.parametrize("case", CASES)
def test_each_layout_is_trained_as_it_is_meant(case):
    assert shown(CASES[case][0]) == CASES[case][1]


def test_only_the_last_turn_is_trained_on_request():
    assert shown({"messages": corrected()}, last_turn_only=True) == ONLY_THE_LAST


def test_a_base64_source_is_the_image():
    data = base64.b64encode((chats.folder() / "1.png").read_bytes()).decode()
    part = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    chats.assert_same_batches([batch_of(chat([part, "Q"], "A"))], [batch_of(QA | {"image": "1.png"})])


def test_a_shards_caption_does_not_replace_its_answer(tmp_path):
    picture = (chats.folder() / "0.png").read_bytes()
    (tmp_path / "a").write_bytes(
        tar(("0.png", picture), ("0.json", json.dumps(QA)), ("0.txt", "Some words on the web"))
    )
    assert shown(tmp_path / "a") == "u:[image]Q| a:«A|»" and read_manifest(tmp_path / "a")[0].unused == ["txt"]


def test_a_shards_other_files_are_fields_and_columns_apply_in_it(tmp_path):
    picture, path = (chats.folder() / "0.png").read_bytes(), tmp_path / "a shard with a long name"
    two = json.dumps(QA | {"one": "1.png", "two": "0.png"})
    for members, columns, expected in [
        ({"png": picture, "txt": "A", "prompt": "Q"}, None, "u:[image]Q| a:«A|»"),
        ({"png": picture, "txt": "Old", "json": '{"new": "A"}'}, {"new": "answer"}, "u:[image]| a:«A|»"),
        ({"0.png": picture, "1.png": picture, "json": two}, "{one:image,two:image}", "u:[image][image]Q| a:«A|»"),
        ({"img": picture, "json": json.dumps(QA)}, {"img": "image"}, "u:[image]Q| a:«A|»"),
    ]:
        path.write_bytes(tar(*((f"0.{name}", data) for name, data in members.items()), ("0.npy", "x"), ("README", "x")))
        (sample,) = read_manifest(path, columns=columns)
        assert shown(path, columns=columns) == expected and "npy" in sample.unused
    with pytest.raises(OptimusError, match="Nothing reads its img"):
        read_manifest(path)


def test_a_prompt_beside_the_data_is_every_rows_and_a_line_may_be_a_list_of_messages(tmp_path):
    (path := tmp_path / "a").write_text(json.dumps({"instruction": "I", "description": "x", "data": [QA]}))
    assert shown(path) == "u:I\nQ| a:«A|»"
    path.write_text(json.dumps(corrected(loss=False)) + "\n")
    assert shown(path) == ONLY_THE_LAST


def test_think_blocks_are_trained_in_every_turn_and_never_doubled():
    using, block = processor(template=THINKING), "<think>\nT\n</think>\n\n"
    assert shown(chat("Q", f"{block}A"), using) == THOUGHT
    assert shown(chat("Q", f"{block}A", "R", f"{block}B"), using) == f"{THOUGHT} u:R| a:«{block}B|»"
    assert shown(chat("Q", "A", "R", "B"), using) == "u:Q| a:«A|» u:R| a:«<think>\n\n</think>\n\nB|»"


def test_tools_take_the_templates_own_form_or_else_tags():
    as_string = {"type": "function", "id": "1", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    calls = [turn("assistant", None, tool_calls=[as_string]), turn("tool_call", json.dumps(CALL))]
    for call, result, tools in zip(
        calls, ("tool", "tool_response"), ([TOOL], json.dumps([TOOL["function"]])), strict=True
    ):
        row = {"messages": [turn("user", "Q"), call, turn(result, "ok"), *corrected()[2:]], "tools": tools}
        schema, using = json.dumps(TOOL).replace(END, "|"), processor(template=THINKING)
        assert shown(row, using) == (
            f's:Tools: [{schema}]| u:Q| a:«call zoom({{"by": 2}})|» t:ok| u:R| a:«<think>\n\n</think>\n\nA|»'
        )
        assert (batch_of(row, using)["input_ids"] == using.tokenizer.eos_token_id).sum() == 6
        assert shown(row) == (
            f"s:You can call these tools:\n<tools>\n{schema}\n</tools>| u:Q| a:«<tool_call>\n{json.dumps(CALL)}\n"
            "</tool_call>|» u:<tool_response>\nok\n</tool_response>| u:R| a:«A|»"
        )


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_a_calls_arguments_are_trained_under_each_name_and_a_result_may_be_an_object(key):
    call = json.dumps({"name": "zoom", key: {"by": 2}, "id": "1"})
    messages = [turn("user", "Q"), turn("function_call", f"<think>T</think>\n{call}"), turn("tool", {"ok": 1})]
    assert shown({"messages": [*messages, turn("assistant", "A")]}) == (
        f"u:Q| a:«<think>T</think>\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>|» "
        'u:<tool_response>\n{"ok": 1}\n</tool_response>| a:«A|»'
    )


def test_parts_take_their_images_by_index():
    parts = [{"type": "image", "index": 1}, {"type": "image", "index": 0}, "Q"]
    indexed, plain = chat(parts, "A", images=["0.png", "1.png"]), chat("Q", "A", images=["1.png", "0.png"])
    chats.assert_same_batches([batch_of(indexed)], [batch_of(plain)])


def test_a_template_that_drops_a_turn_is_refused():
    using = processor(template=THINKING.replace("for m in messages %}", "for m in messages if m.role != 'system' %}"))
    with pytest.raises(OptimusError, match="leaves out one of its turns"):
        shown(QA | {"system": "S"}, using)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Qwen2.5-VL gets it as 588 x 420."""
    Image.new("1", (1600, 1200)).save(path := tmp_path_factory.mktemp("boxes") / "large.png")
    return str(path)


def test_boxes_follow_the_resize_in_the_models_own_units(large):
    def answer(text, kind="Qwen2_5_VL", images=(large,), **options):
        return shown(chat("Q", text, images=list(images)), processor(kind), **options).partition("«")[2][:-2]

    pixels = '{"bbox_2d": [1000, 800, 1400, 1100]}, {"point_2d": [800, 600]}'
    assert batch_of(QA | {"image": large})["image_grid_thw"].tolist() == [[1, 420 // 14, 588 // 14]]
    assert answer(pixels) == '{"bbox_2d": [368, 280, 514, 385]}, {"point_2d": [294, 210]}'
    assert answer(pixels, "Qwen3VL", boxes="pixels") == '{"bbox_2d": [625, 667, 875, 917]}, {"point_2d": [500, 500]}'
    assert answer(pixels, boxes="keep") == pixels and answer('"point_2d": [8, 6]', "Qwen3VL") == '"point_2d": [8, 6]'
    assert answer('"point_2d": [[800, 600], [0.5, 1.0]]') == '"point_2d": [[294, 210], [294, 420]]'
    call = turn("tool_call", {"name": "zoom", "arguments": {"point_2d": [800, 600]}})
    assert '{"point_2d": [294, 210]}' in shown({"messages": [turn("user", "Q"), call], "image": large})
    with pytest.raises(OptimusError, match="from 0 up"):
        answer('"point_2d": [-1, 600]')
    for options, message in [
        ({"kind": "Qwen3VL"}, "not in thousandths. Set data.boxes=pixels"),
        ({"images": ["0.png"]}, "outside its image of 16 x 16"),
        ({"images": [large, "0.png"]}, "no single image to follow"),
    ]:
        with pytest.raises(OptimusError, match=message):
            answer(pixels, **options)


def test_objects_fill_their_tags_and_box_tokens_stay_tokens(large):
    objects = {"ref": ["disc"], "bbox": [[0.5, 0.5, 1, 1]], "bbox_type": "norm1", "image_id": [1]}
    row = chat("Find <ref-object>.", "<bbox>", images=["0.png", large], objects=objects)
    assert shown(row).endswith(
        "<|object_ref_start|>disc<|object_ref_end|>.| a:«<|box_start|>(294,210),(588,420)<|box_end|>|»"
    )
    assert (batch_of(chat("Q", "<|box_start|>(1,2)<|box_end|>"))["labels"] >= 0).sum() == 1 + len("(1,2)") + 2
    plain = load_processor(chats.folder() / "idefics3")
    batch = batch_of(row | {"objects": {"ref": ["disc"], "bbox": [[4, 4, 8, 16]]}}, plain)
    assert "Find disc.<end_of_utterance>\nassistant: [250, 250, 500, 1000]" in plain.decode(batch["input_ids"][0])
    with pytest.raises(OptimusError, match="a ref for each <ref-object>"):
        shown(row | {"objects": objects | {"ref": []}})


def test_a_strip_that_is_too_thin_for_qwen_is_padded(tmp_path):
    Image.new("RGB", (2048, 9)).save(tmp_path / "strip.png")
    data = chats.data(tmp_path, "", [QA | {"image": "strip.png"}], processor=processor())
    (batch,) = data.train_dataloader()
    assert shown(QA | {"image": str(tmp_path / "strip.png")}) == "u:[image]Q| a:«A|»"
    assert data.sample_sizes()[0][0].tokens == batch["input_ids"].shape[1]


@pytest.mark.parametrize("kind", ["smolvlm", "Qwen2_5_VL", "Qwen3VL"])
def test_a_video_has_the_inputs_of_the_models_own_processor(kind):
    using = load_processor(chats.folder() / kind) if kind == "smolvlm" else processor(kind)
    row = chat("See <video>Which?", "This", videos=["0.mp4"])
    data = chats.data(chats.folder(), "", [row], processor=using, video_fps=4, video_frames=4)
    (batch,), sample = data.train_dataloader(), parse_row(row, chats.folder(), "row")
    about = {"total_num_frames": 15, "fps": 10.0, "duration": 1.5, "frames_indices": [0, 4, 9, 14]}
    inputs = {"videos": [np.stack(load_video(sample.videos[0], 4, 4))], "video_metadata": [about]}
    text = using.apply_chat_template(sample.parts()).rstrip()
    expected = data.processor(text=text, do_sample_frames=False, return_tensors="pt", **inputs)
    assert data.processor.decode(batch.pop("labels")[0][-5:]).startswith("This")
    torch.testing.assert_close(batch, dict(expected), check_dtype=False)
    assert data.sample_sizes()[0][0].tokens == pytest.approx(batch["input_ids"].shape[1], abs=30 * (kind == "Qwen3VL"))
    frames = 4 if kind == "smolvlm" else int(batch["video_grid_thw"][0, 0])
    assert data.sample_sizes()[0][0].items == {"vision": frames} and frames > 1
    assert (data.processor.video_processor.fps, data.kinds) == (4, {"video"}) and using.video_processor.fps != 4


def test_videos_that_the_model_cannot_take_or_pack_are_refused():
    row = chat("Q", "A", video="0.mp4")
    with pytest.raises(OptimusError, match="the model's chat template places"):
        batch_of(row, load_processor(chats.folder() / "llava"))
    with pytest.raises(OptimusError, match=r"data\.packing=false"):
        batch_of(row, packing=True)


ASKED = [  # fields beside a question and an answer, and the guess
    ({"hint": "x"}, "hint:prompt"),
    ({"context": "A"}, "context:prompt"),
    ({"context": "3, 1"}, "context:prompt"),
    ({"sentence": "x", "answer": "x."}, "sentence:ignore"),
    ({"opa": "x", "opb": "y"}, "opa:a,opb:b"),
    ({"option_1": 4, "option_2": 5}, "option_1:a,option_2:b"),
    ({"candidates": ["x", "y"]}, "candidates:choices"),
    ({"solution": "x"}, "solution:reasoning"),
    ({"response": "x"}, "answer:ignore"),
    ({"question_title": "x"}, "question_title:prompt"),
    ({"img": "0.png"}, "img:image"),
    ({"scan": {"bytes": b"x"}}, "scan:image"),
    ({"photo_url": "https://127.0.0.1/1"}, "photo_url:image"),
    ({"image": "0.png", "image_2": "1.png"}, "image_2:image"),
    ({"images": ["0.png"], "image": "1.png"}, "image:image"),
    ({"Notes, 2": "Some words in a row"}, "notes_2:ignore"),
    ({"说明": "这是一张红色的图片"}, "说明:ignore"),
    ({"loss_mask": [0, 1]}, "loss_mask:ignore"),
    ({"audio": "0.wav", "offset": 1.5}, "offset:ignore"),
    *(({name: value}, f"{name}:ignore") for name, value in {"label": False, "kto_tag": "False", "rejected": 1}.items()),
]


@pytest.mark.parametrize(("fields", "guess"), ASKED, ids=range(len(ASKED)))
def test_a_field_that_may_matter_stops_the_run_with_a_line_to_paste(fields, guess):
    with pytest.raises(OptimusError, match=re.escape(f"such as: 'data.columns={{{guess}}}'")):
        parse_row(QA | fields, None, "row")


def test_a_messages_field_that_may_matter_stops_the_run_too():
    row = {"messages": [turn("user", "Q"), turn("assistant", "A", thought="T")]}
    with pytest.raises(OptimusError, match="Nothing reads its thought"):
        shown(row)
    assert shown(row, columns={"thought": "reasoning"}) == THOUGHT


@pytest.mark.parametrize("flag", [{"is_good": False}, {"kto_tag": False}, {"mask": True}, {"step_loss_mask": 0}])
def test_an_answers_unknown_flag_stops_the_run_and_the_pasted_line_masks_it(flag):
    with pytest.raises(OptimusError, match=f"Nothing reads its {next(iter(flag))}") as refusal:
        shown(row := {"messages": corrected(**flag)})
    assert shown(row, columns=re.search("columns=(.*)'", str(refusal.value))[1]) == ONLY_THE_LAST


@pytest.mark.parametrize(
    ("row", "guess"),
    [
        ({"question": "Q", "answers": ["A"], "questionId": 3}, "answers:answer,questionid:ignore"),
        ({"query": "Q", "label": ["6"], "human_or_machine": 0}, "label:answer,human_or_machine:ignore"),
        ({"question": "Q", "best_answer": "A", "answers": [{}]}, "best_answer:answer,answers:ignore"),
        (
            {"comment_number": "0", "comment": "A", "topline": "Q"},
            "comment_number:ignore,comment:answer,topline:prompt",
        ),
    ],
)
def test_the_line_to_paste_finds_the_answer(row, guess):
    with pytest.raises(OptimusError, match=re.escape(f"columns={{{guess}}}'")):
        parse_row(row | {"image": "0.png"}, None, "row")


def test_what_a_name_leaves_open_is_not_guessed():
    with pytest.raises(OptimusError, match=r"columns=\{toxic:ignore\}"):
        parse_row({"messages": corrected(toxic=False)}, None, "row")
    with pytest.raises(OptimusError, match="may count from 0, or from 1"):
        parse_row(QA | {"op1": "x", "op2": "y", "answer": "1"}, None, "row", columns={"op1": "a", "op2": "b"})


def test_a_clips_old_path_is_no_second_clip():
    sample = parse_row({"file": "/old/a.flac", "audio": {"bytes": b"x"}, "text": "A"}, None, "row")
    assert (sample.audios, sample.unused) == ([b"x"], ["file"])


def test_metadata_and_copies_pass_and_are_listed():
    extra = {"id": 1, "image_id": "a.png", "image_path": "old.png", "source": "Some words in a row", "question": "Q"}
    extra |= {"width": 3, "colour": "red", "similarity": "0.3", "meta": {"prompt": "x"}, "hint": ""}
    assert parse_row(chat("Q", "A", image="0.png", **extra), None, "row").unused == sorted(extra.keys() - {"hint"})


def test_the_pasted_line_reads_a_table_with_its_own_names(tmp_path):
    (path := tmp_path / "own.csv").write_text("Export, 2024\nid;图片;Other Picture;description\n7;0.png;1.png;A, B\n")
    with pytest.raises(OptimusError, match="row 3: It needs messages") as refusal:
        shown(path)
    (pasted,) = shlex.split(str(refusal.value).partition("such as: ")[2])
    assert pasted == "data.columns={图片:image,other_picture:image,description:answer}"
    split = [f"data.columns={pair}" for pair in pasted.partition("=")[2].strip("{}").split(",")]  # as without quotes
    (argument,) = rewritten([pasted])
    assert rewritten(split) == rewritten([argument]) == [argument]
    assert shown(path, columns=argument.partition("=")[2].strip('"')) == "u:[image][image]| a:«A, B|»"


def test_what_would_stop_or_void_the_run_is_found_before_the_first_batch():
    rows = [QA | {"image": "0.png"}] * 99
    for source, message in [
        ([*rows, QA | {"image": "gone.png"}], r"index 99: There is no file .*gone\.png"),
        ([*rows, QA | {"video": ["0.png", "gone.png"]}], r"index 99: There is no file .*gone\.png"),
        ([*rows, QA | {"hint": "x"}], "index 99: Nothing reads its hint"),
        ([chat("<image>Q", "A")] * 3, "<image> tag without its image in 3 of 3 rows, and no row has any"),
    ]:
        with pytest.raises(OptimusError, match=message):
            chats.data(chats.folder(), "", source, processor=processor()).train_dataloader()
    kept = chats.data(
        chats.folder(), "", [QA, QA | {"answer": "B", "label": False}], processor=processor(), bad_rows="skip"
    )
    (batch,) = kept.train_dataloader()
    assert processor().decode(batch["labels"][batch["labels"] >= 0]) == f"A{END}"
