"""Records with images, against the ids that transformers' processors give."""

import base64
import csv
import json
import os
import random
from functools import cache
from itertools import count
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import packprep
from packprep.images.store import image_id
from packprep.pipeline.inputs.find import find_inputs
from packprep.pipeline.options import read_keywords
from packprep.pipeline.progress import Observer
from packprep.pipeline.stages.run import BuildRequest, start_run
from tests.building import (
    TINY,
    chatml,
    hub_file,
    read_rows,
    read_segments,
    read_table,
    turns,
    write_jsonl,
)
from tests.images import tiny
from tests.support import shared
from tests.web_server import Site, serve

A, B = tiny.picture(30, 17), tiny.picture(12, 40, format="JPEG")
BASE64 = base64.b64encode(A).decode()
URI = f"data:image/png;base64,{BASE64}"
ASKED = {"messages": turns("<image>What is it?", "A cat"), "images": ["a.png"]}


def text(words):
    return {"type": "text", "text": words}


def asking(*parts, **keys):
    return {"messages": [{"role": "user", "content": list(parts)} | keys, *turns("", "A cat")[1:]]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda family: tiny.save_folder(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "a.png").write_bytes(A)
    (folder / "b.jpg").write_bytes(B)
    return folder


@pytest.fixture
def build(data, model):
    numbers = count()

    def run(records, family="qwen3_vl", out=None, **options):
        source = write_jsonl(data / "data.jsonl", records) if type(records) is list else records
        out = data.parent / (out or f"out{next(numbers)}")
        usual = {"tokenizer": model(family), "seq_len": 4096, "engine": "hf"}
        usual["strict"] = family != "llava"  # Its template ends no answer.
        stats = packprep.build(source, out, **usual | options)
        return SimpleNamespace(folder=out, stats=stats, ids=ids_of(out), images=images_of(out))

    return run


def ids_of(out):
    return [ids for _, segments in sorted(read_segments(out).items()) for _, ids, _ in segments]


def columns_of(out, name):
    found = []
    for row in read_rows(out):
        values, edges = row.get(name, [0] * len(row["input_ids"])), row["cu_seqlens"]
        found += [(doc, values[edges[n] : edges[n + 1]]) for n, doc in enumerate(row["doc_ids"])]
    return [values for _, values in sorted(found, key=lambda item: item[0])]


def images_of(out):
    return [[value for value in column if value > 0] for column in columns_of(out, "image_ids")]


def expected(folder, messages, **options):
    return tiny.reference(folder, messages, "np", **options)["input_ids"][0].tolist()


def image(path):
    return {"type": "image", "path": str(path)}


@pytest.mark.parametrize(
    ("family", "options"),
    [(name, {}) for name in tiny.FAMILIES]
    + [("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10})],
)
def test_ids_are_the_processors(family, options, build, model, data):
    rng, chats, files, numbers = random.Random(family), [], [], count()

    def part():
        if rng.random() < 0.5:
            return text(rng.choice(["", "\n", " "]) + rng.choice(["Wer ist 雨?", "is a", "x\n"]))
        tags = Image.Exif()
        tags[0x0112] = rng.choice([1, 1, 3, 6, 8])
        size, path = (rng.randint(1, 90), rng.randint(1, 90)), data / f"{next(numbers)}.img"
        path.write_bytes(tiny.picture(*size, format=rng.choice(["PNG", "JPEG"]), exif=tags))
        files[-1].append(image_id(path.read_bytes()))
        return image(path)

    for _ in range(20):
        files.append([])
        chat = [{"role": "system", "content": "Be brief"}] if rng.random() < 0.3 else []
        for _ in range(rng.randint(1, 3)):
            chat = chat + turns([part() for _ in range(rng.randint(1, 3))], "Qq")
        chats.append(chat)
    chats.append(turns("No picture", "Qq"))
    built = build([{"messages": chat} for chat in chats], family, processor_option=options)
    assert built.ids == [expected(model(family), chat, **options) for chat in chats]
    assert built.images == [*files, []]
    assert not any("dropped" in note or "typed" in note for note in built.stats["notes"])

    decode = tiny.real_processor(model(family)).tokenizer.decode
    slots = ["<|image_pad|>", "<image>", "<IMG_CONTEXT>", "<image_soft_token>"]
    wrappers = ["<|vision_start|>", "<|vision_end|>", "<img>", "</img>", "<start_of_image>"]
    wrappers += ["<end_of_image>", "<fake_token_around_image>", "<global-img>"]
    columns = (columns_of(built.folder, name) for name in ("loss_mask", "image_ids"))
    for chat, *values in zip(chats, built.ids, *columns, strict=True):
        ids, mask, spans = map(np.array, values)
        assert (spans[np.isin(ids, list(map(tiny.token_id, slots + wrappers)))] != 0).all()
        assert not (mask & (spans != 0)).any() and "雨" not in decode(ids[spans != 0])
        assert decode(ids[mask]).count("Qq") == sum(m["role"] == "assistant" for m in chat)
        assert "is" not in decode(ids[mask])


def test_the_real_smolvlm_processor_agrees_on_real_pictures(build):
    from transformers import AutoProcessor

    name, source = "HuggingFaceTB/SmolVLM-256M-Instruct", shared("images/mathv/bytes.parquet")
    hub_file(name)
    options = {"size": {"longest_edge": 1024}}
    built = build(source, tokenizer=name, engine="auto", processor_option=options)
    processor = AutoProcessor.from_pretrained(name, **options)
    for record, ids in list(zip(pq.read_table(source).to_pylist(), built.ids, strict=True))[::6]:
        uri = "data:image/jpeg;base64," + base64.b64encode(record["images"][0]["bytes"]).decode()
        prompt = processor.apply_chat_template(record["messages"])
        assert ids == processor(text=prompt, images=[uri])["input_ids"][0]


QUESTION = text("What is it?")
FORMS = {
    "llava": {
        "image": "a.png",
        "conversations": [
            {"from": "human", "value": "<image>What is it?"},
            {"from": "gpt", "value": "A cat"},
        ],
    },
    "no mark": {"messages": turns("What is it?", "A cat"), "images": ["a.png"]},
    "numbered": {"question": "<image1>What is it?", "answer": "A cat", "image": "./x/../a.png"},
    "completion": {"prompt": "What is it?", "completion": "A cat", "images": [URI]},
    "own mark": ASKED | {"messages": turns("<|image_pad|>What is it?", "A cat")},
    "own mark, wrapped": ASKED
    | {"messages": turns("<|vision_start|><|image_pad|><|vision_end|>What is it?", "A cat")},
    "trl": asking({"type": "image", "text": None}, QUESTION) | {"images": [{"path": "a.png"}]},
    "qwen": asking({"type": "image", "image": "file://a.png"}, QUESTION),
    "untyped": asking({"image": "a.png"}, {"text": "What is it?"}),
    "openai": asking({"type": "image_url", "image_url": {"url": URI, "detail": "low"}}, QUESTION),
    "responses": asking({"type": "input_image", "image_url": URI}, QUESTION),
    "anthropic": asking(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
        QUESTION,
    ),
    "gemini": asking({"inlineData": {"mimeType": "image/png", "data": BASE64}}, QUESTION),
    "bedrock": asking({"image": {"format": "png", "source": {"bytes": BASE64}}}, QUESTION),
    "ollama": asking(QUESTION, images=[BASE64]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_ids(form, build, model, data):
    built = build([FORMS[form]])
    chat = asking(image(data / "a.png"), QUESTION)["messages"]
    assert built.ids == [expected(model("qwen3_vl"), chat)]
    assert built.images == [[image_id(A)]]
    assert not built.stats.get("unread") and not built.stats["notes"]


def test_tables_and_python_objects_hold_images(build, data):
    usual = build([ASKED]).ids
    record = ASKED | {"images": [{"bytes": A, "path": "gone.png"}]}
    pq.write_table(pa.Table.from_pylist([record]), data / "t.parquet")
    with (data / "t.csv").open("w") as file:
        csv.writer(file).writerows(
            [["question", "answer", "images"], ["What is it?", "A cat", "['a.png']"]]
        )
    with Image.open(data / "a.png") as opened:
        objects = [iter([record]), iter([ASKED | {"images": [opened]}])]
        for source in (data / "t.parquet", data / "t.csv", *objects):
            assert build(source).ids == usual


def test_numbered_marks_refer_to_the_named_columns_in_order(build):
    record = {"question": "<image 2> or <image 1>? Not <image 2>", "answer": "<image 1>"}
    record |= {"front": "a.png", "back": "b.jpg", "side": None}
    built = build([record], field={"images": "front+back+side"})
    assert built.images == [[image_id(B), image_id(A)]]
    built = build([{"question": "<image1> and <image2>", "answer": "a", "image": "a.png"}])
    assert built.images == [[image_id(A)]]
    assert "several numbered marks" in next(iter(built.stats["notes"]))


def test_each_sequence_of_a_divided_chat_has_the_images_up_to_its_end(build, model, data):
    chat = turns([image(data / "a.png"), text("q")], "a", [image(data / "b.jpg"), text("r")], "b")
    chat[1]["reasoning_content"] = chat[3]["reasoning_content"] = "Hm"
    built = build([{"messages": chat}], "qwen3_5", template_var={"enable_thinking": True})
    assert sorted(built.images, key=len) == [[image_id(A)], [image_id(A), image_id(B)]]
    sequences = [expected(model("qwen3_5"), chat[:end]) for end in (2, 4)]
    assert sorted(built.ids, key=len) == sequences


def test_both_sides_of_a_pair_have_the_images(build, model, data):
    question = [image(data / "a.png"), text("or"), image(data / "b.jpg")]
    chats = [turns(question, answer) for answer in ("Yes", "No")]
    listed = {"prompt": "<image>or<image>", "chosen": "Yes", "rejected": "No"}
    for record in (
        listed | {"images": ["a.png", "b.jpg"]},
        {"chosen": chats[0], "rejected": chats[1]},
    ):
        built = build([record], "llava")
        assert built.ids == [expected(model("llava"), chat) for chat in chats]
        assert built.images == [[image_id(A), image_id(B)]] * 2


def test_a_plain_completion_has_its_images_written_in_place(build, model, data):
    record = {"prompt": "See <image>: ", "completion": "a cat", "image": "a.png"}
    whole = "See <|vision_start|><|image_pad|><|vision_end|>: a cat<|im_end|>"
    made = tiny.real_processor(model("qwen3_vl"))(text=whole, images=[str(data / "a.png")])
    assert build([record], kind="completion").ids == made["input_ids"]


def test_marks_on_characters_follow_the_text_around_an_image(build):
    ranges = [{"begin_offset": 10, "end_offset": 12, "train": True}]
    asked = {"role": "user", "content": "ab <image>xyz cd", "train_detail": ranges}
    built = build([{"messages": [asked], "images": ["a.png"]}])
    trained = np.array(built.ids[0])[columns_of(built.folder, "loss_mask")[0]]
    assert trained.tolist() == list(map(tiny.token_id, "xyz"))


def test_the_processors_template_comes_before_the_tokenizers(build, model, tmp_path):
    folder = tiny.save_folder("qwen3_vl", tmp_path / "older")
    template = (folder / "chat_template.jinja").rename(folder / "moved").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    config = {"eos_token": "<|im_end|>", "chat_template": chatml(tmp_path).read_text()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert build([ASKED], tokenizer=folder).ids == build([ASKED]).ids


BAD_IMAGES = [
    ({"images": ["gone.png"]}, "'gone.png' is not in .*--image-root"),
    ({"images": ["cut.jpg"]}, "'cut.jpg' is cut off"),
    ({"images": ["cut.png"]}, "'cut.png' is cut off"),
    ({"images": ["thin.png"]}, "which the processor refuses"),
    ({"images": ["data.jsonl"]}, "in none of the formats"),
    ({"images": ["pipe"]}, "is not a file"),
    ({"images": ["a\0.png"]}, "not a valid path"),
    ({"images": ["../secret.png"]}, "lies outside"),
    ({"images": ["../data2/secret.png"]}, "lies outside"),
    ({"images": ["link.png"]}, "lies outside"),
    ({"images": ["up/secret.png"]}, "lies outside"),
    ({"images": ["http://127.0.0.1:9/a.png"]}, "never fetched"),
    ({"images": ["data:image/png;base64,é"]}, "not valid base64"),
    ({"images": [None]}, "an image is missing or null"),
    ({"images": []}, "1 mark.* lists 0 image"),
    ({"images": ["a.png", "b.jpg"]}, "1 mark.* lists 2 image"),
    ({"messages": turns("<image1><image3>", "a"), "images": ["a.png"] * 2}, "lists 2 image"),
    ({"messages": [{"role": "system", "content": "<image>"}, *turns("q", "a")]}, "wrote 0"),
    ({"videos": ["a.mp4"]}, "only text and images"),
]


@pytest.fixture
def bad_files(data):
    (data / "cut.jpg").write_bytes(B[:-40])
    (data / "cut.png").write_bytes(A[:-40])
    (data / "thin.png").write_bytes(tiny.picture(500, 2))
    (data.parent / "secret.png").write_bytes(A)
    (data / "link.png").symlink_to("../secret.png")
    (data / "up").symlink_to("..")
    os.mkfifo(data / "pipe")


@pytest.mark.parametrize(("change", "cause"), BAD_IMAGES)
def test_a_bad_image_stops_the_build_at_its_line(change, cause, build, bad_files):
    with pytest.raises(packprep.PackprepError, match=f"data.jsonl, line 2: .*{cause}"):
        build([ASKED, ASKED | change])


def test_a_bad_image_can_be_skipped_as_a_bad_record(build, bad_files):
    records = [ASKED | change for change, _ in BAD_IMAGES]
    built = build([*records, ASKED], on_bad_record="skip")
    reasons = [row["reason"] for row in read_table(built.folder)]
    assert reasons == ["bad record"] * len(records) + [None]


def test_paths_start_at_each_files_folder_or_the_root(build, data):
    other = write_jsonl(data.parent / "other/data.jsonl", [ASKED])
    (other.parent / "a.png").write_bytes(B)
    first = write_jsonl(data / "first.jsonl", [ASKED])
    assert build((first, other)).images == [[image_id(A)], [image_id(B)]]
    assert build(other, image_root=data).images == [[image_id(A)]]
    leaving = ASKED | {"images": ["../other/a.png"]}
    assert build([leaving], allow_outside_images=True).images == [[image_id(B)]]


@pytest.mark.parametrize(
    ("change", "advice", "options"),
    [
        ({"images": ["secret.png"]}, "--image-root DIR", {"image_root": "."}),
        ({"images": ["link.png"]}, "--allow-outside-images", {"allow_outside_images": True}),
        ({"images": ["../secret.png"]}, "--allow-outside-images", {"allow_outside_images": True}),
        ({"images": [], "pic": "a.png"}, "--field images=", {"field": {"images": "pic"}}),
        (
            {"messages": turns([{"type": "image"}, QUESTION], "A"), "images": [], "pic": "a.png"},
            "lists none; name their column with --field images=",
            {"field": {"images": "pic"}},
        ),
    ],
)
def test_the_named_flag_finds_the_image(
    change, advice, options, build, data, bad_files, monkeypatch
):
    monkeypatch.chdir(data.parent)
    with pytest.raises(packprep.PackprepError, match=advice):
        build([ASKED | change])
    assert build([ASKED | change], **options).images == [[image_id(A)]]


def test_an_image_outside_is_found_by_its_path_from_another_root(build, data, bad_files):
    with pytest.raises(packprep.PackprepError, match="--image-root that holds it, and write its"):
        build([ASKED | {"images": ["../secret.png"]}])
    mended = ASKED | {"images": ["secret.png"]}
    assert build([mended], image_root=data.parent).images == [[image_id(A)]]


def test_an_image_after_the_first_records_names_the_flag_that_reads_it(build, data):
    records = [{"messages": turns("q" * 40_000, "a")}] * 3 + [ASKED]
    with pytest.raises(packprep.PackprepError, match=r"line 4: .*--image-root"):
        build(records)
    assert build(records, image_root=data, overflow="drop").images == [[image_id(A)]]


def test_a_mistyped_image_root_is_mended(build, data):
    with pytest.raises(packprep.PackprepError, match=r"dta: no such folder\. Check the path"):
        build([ASKED], image_root=data.parent / "dta")
    assert build([ASKED], image_root=data).images == [[image_id(A)]]


def test_images_are_sized_alike_for_a_mix(build, model, data):
    def mixed(*built):
        return packprep.mix([packprep.load(dataset.folder) for dataset in built], None)

    small = {"max_pixels": 300}
    first = build([ASKED], processor_option=small)
    with pytest.raises(packprep.PackprepError, match="same --tokenizer and --processor-option"):
        mixed(first, build([ASKED]))
    (batch,) = packprep.PackedLoader(mixed(first, build([ASKED], processor_option=small)), 2)
    chat = turns([image(data / "a.png"), text("What is it?")], "A cat")
    alone = tiny.reference(
        model("qwen3_vl"), chat, size={"shortest_edge": 256, "longest_edge": 300}
    )
    assert batch.input_ids.tolist() == alone["input_ids"][0].tolist() * 2
    assert batch.pixels["pixel_values"].equal(alone["pixel_values"].repeat(2, 1))


def test_a_model_without_a_processor_is_refused(build, tmp_path):
    with pytest.raises(packprep.PackprepError, match=r"line 1: .*has no image processor"):
        build([ASKED], tokenizer=TINY, chat_template=chatml(tmp_path))
    assert build([ASKED]).images == [[image_id(A)]]
    with pytest.raises(packprep.PackprepError, match="--image-root would not be used"):
        build([{"text": "a"}], image_root=tmp_path)


@pytest.mark.parametrize(
    ("record", "advice"),
    [
        ({"text": "A cat", "image": "a.png"}, "write the record as a chat"),
        ({"messages": turns("q", "a"), "img_path": "a.png"}, "--field images=img_path"),
    ],
)
def test_images_that_are_not_read_stop_the_build(record, advice, build):
    with pytest.raises(packprep.PackprepError, match=f"holds images, and was not read.*{advice}"):
        build([record])


def test_a_changed_image_is_another_input(build, data):
    build([ASKED], out="same")
    os.utime(data / "a.png", (0, 0))
    build([ASKED], out="same")
    (data / "a.png").write_bytes(tiny.picture(30, 17, seed=1))
    with pytest.raises(packprep.PackprepError, match="differs in its inputs"):
        build([ASKED], out="same")


def test_a_small_file_of_many_images_is_divided_among_the_workers(data, model, tmp_path):
    source = data / "many.json"
    source.write_text(json.dumps([ASKED] * 3000))
    options, settings = read_keywords(seq_len=64, tokenizer=model("llava"), workers=2)
    found = find_inputs([source], tmp_path / "out", options, Observer())
    with start_run(BuildRequest([source], options, settings), found, tmp_path, False) as run:
        assert run.runtime.executor._count == 2
        assert len(run.chunks()) > 10


def test_images_lie_beside_a_file_in_a_store(build, data, bucket):
    records = write_jsonl(data / "data.jsonl", [ASKED, ASKED | {"images": ["../b.jpg"]}])
    for name, file in {"in/data.jsonl": records.read_bytes(), "in/a.png": A, "b.jpg": B}.items():
        (bucket.url / name).write_bytes(file)
    source = f"{bucket.url}/in/data.jsonl"
    assert build(source, allow_outside_images=True).images == [[image_id(A)], [image_id(B)]]
    assert build(source, out="same", on_bad_record="skip").images == [[image_id(A)]]
    (bucket.url / "in/a.png").write_bytes(B)
    with pytest.raises(packprep.PackprepError, match="differs in its inputs"):
        build(source, out="same", on_bad_record="skip")


def test_images_lie_beside_a_file_on_the_web_and_no_url_is_fetched(build, data):
    (data / "a b#.png").write_bytes(A)
    site = Site(data)
    with serve(site) as address:
        names = ["a b#.png", f"{address}/b.jpg", "/b.jpg"]
        write_jsonl(data / "data.jsonl", [ASKED | {"images": [name]} for name in names])
        assert build(f"{address}/data.jsonl", on_bad_record="skip").images == [[image_id(A)]]
    assert set(site.asked) == {"/data.jsonl", "/a b#.png"}


def test_images_lie_beside_a_hub_datasets_file(build, data, monkeypatch):
    datasets = pytest.importorskip("datasets")
    write_jsonl(data / "x.jsonl", [ASKED, ASKED | {"images": ["../../other/a.png"]}])
    config = SimpleNamespace(data_files={"train": ["hf://datasets/owner/name@abc/data/x.jsonl"]})
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda *_, **__: SimpleNamespace(config=config)
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: data.parent / name)
    built = build("hf://datasets/owner/name", on_bad_record="skip", allow_outside_images=True)
    assert built.images == [[image_id(A)]]


def two_questions(first, second, **columns):
    return {"messages": turns(first, "A cat", second, "A dog"), **columns}


def test_images_go_where_the_record_puts_them(build):
    def picks(index):
        return [{"type": "image", "index": index}, text("Which?")]

    listed = {"images": ["a.png", "b.jpg"]}
    records = [
        two_questions("<image>Which?", "<image>Which?", images=["b.jpg", "a.png"]),
        two_questions("<img>b.jpg</img>Which?", "<img>a.png</img>Which?"),
        two_questions(picks(1), picks(0), **listed),
        two_questions("<|image_2|>Which?", "<|image_1|>Which?", **listed),
        two_questions("<y>Which?", "<x>Which?", images={"<x>": "a.png", "<y>": "b.jpg"}),
        two_questions(*([text("<image>Which?"), {"image": name}] for name in ("b.jpg", "a.png"))),
    ]
    result = build(records)
    assert result.ids == result.ids[:1] * 6 and result.images == result.images[:1] * 6
    assert not result.stats["unread"]
    numbered = {"image_2": "b.jpg", "image_1": "a.png", "image_3": None}
    for alone in (records[1], two_questions("<image 2>Which?", "<image 1>Which?", **numbered)):
        other = build([alone])
        assert (other.ids, other.images) == (result.ids[:1], result.images[:1])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (asking({"type": "image", "index": 1}) | {"images": ["a.png"]}, "count them from 0"),
        (asking({"type": "image", "index": 1}) | {"images": ["a.png"] * 2}, "of index 0 has no"),
        (ASKED | {"images": {"<x>": "a.png"}}, "the image <x> has no place"),
        (two_questions([{"image": "a.png"}], "What is SVG's <image>?"), "1 mark"),
        (ASKED | {"messages": turns("Where?", "<bbox>")}, "'objects'"),
        (ASKED | {"messages": turns("In <bbox>?", "A cat"), "objects": {"bbox": [1]}}, "'objects'"),
    ],
)
def test_a_placeholder_that_cannot_be_filled_in_is_refused(build, record, cause):
    with pytest.raises(packprep.PackprepError, match=cause):
        build([record])


def test_boxes_that_are_written_out_and_tags_that_are_switched_off_stay_text(build):
    boxed = ASKED | {"messages": turns("Where, in <bbox> tags?", "<bbox>1 2 3 4</bbox>")}
    answers = ["<bbox> 1 2 3 4", "Use a <bbox> tag.", "<item>\n<img>c.png</img>\n</item>"]
    answers += ["Write `<img>c.png</img>`.", 'tag = "<img>c.png</img>"']
    mentions = [ASKED | {"messages": turns("How?", answer)} for answer in answers]
    assert build([boxed, *mentions]).images == [[image_id(A)]] * 6
    assert len(build([{"messages": turns(answer, answer)} for answer in answers]).ids) == 5
    late = [{"messages": turns("q", "a"), "id": "x" * 40_000}] * 3
    late += [{"messages": turns("Is <img>a.png</img> valid HTML?", "No")}]
    with pytest.raises(packprep.PackprepError, match=r"line 4: .*--field images=none"):
        build(late)
    assert len(build(late, field={"images": "none"}).ids) == 4


def test_datasets_merge_once_they_have_the_same_processor(build, tmp_path):
    small = {"processor_option": {"min_pixels": 16, "max_pixels": 64}}
    first, second = build([ASKED], **small), build([ASKED | {"id": 1}])
    with pytest.raises(packprep.PackprepError, match="same --tokenizer and --processor-option"):
        packprep.build([first.folder, second.folder], tmp_path / "both")
    second = build([ASKED | {"id": 1}], **small)
    packprep.build([first.folder, second.folder], tmp_path / "both")
    assert ids_of(tmp_path / "both") == first.ids * 2
