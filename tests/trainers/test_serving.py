"""A dataset's stored template and EOS, as transformers reads them back from a saved model."""

import copy
import json
import shutil

import pytest
import transformers

import packprep
from packprep.errors import PackprepError, UsageError
from packprep.trainers.serving import make_servable
from tests.building import CHATML, TINY, build, read_segments, tiny, turns, without_workers
from tests.cli.calling import call
from tests.images.tiny import real_processor, reference, save_folder, token_id
from tests.support import ROOT
from tests.trainers.words import word_tokenizer
from tests.training import tiny_model

CHATS = [turns(f"the river {number}", "a row") for number in range(4)]
# It reads two variables and a named token, and starts with a line break that must survive.
TEMPLATE = "\n{{ note }}{{ flags.a }}{{ eos_token }}" + CHATML
VARIABLES = {"note": "it's 雨\n\\ %}", "flags": {"a": [None, True]}}
END_OF_TEXT, END_OF_TURN = (tiny().token_to_id(t) for t in ("<|endoftext|>", "<|im_end|>"))


@pytest.fixture(autouse=True)
def _in_process():
    with without_workers():
        yield


def build_chats(folder, template=TEMPLATE, **options):
    folder.mkdir(exist_ok=True)
    (folder / "template.jinja").write_text(template)
    options = {"template_var": VARIABLES, "chat_template": folder / "template.jinja"} | options
    records = [{"messages": chat, "id": f"{folder.name}{n}"} for n, chat in enumerate(CHATS)]
    return build(folder, records, seq_len=128, **options)[0]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    with without_workers():
        return build_chats(tmp_path_factory.mktemp("chats"), validation=1)


def tokenizer_of(folder):
    return packprep.PackedArrowDataset(folder).tokenizer()


def base_tokenizer():
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(TINY), eos_token="<|im_start|>")


def assert_serves_the_stored_ids(tokenizer, dataset, folder):
    tokenizer.save_pretrained(folder / "saved")
    served = transformers.AutoTokenizer.from_pretrained(folder / "saved")
    assert served.eos_token_id == END_OF_TEXT
    served_ids = served.apply_chat_template(CHATS)["input_ids"]
    stored_ids = [ids for [(_, ids, _)] in read_segments(dataset).values()]
    assert stored_ids and all(ids in served_ids for ids in stored_ids)


@pytest.mark.parametrize("part", ["", "validation"])
def test_the_saved_tokenizer_gives_the_stored_ids(chats, tmp_path, part):
    assert_serves_the_stored_ids(tokenizer_of(chats / part), chats / part, tmp_path)


def test_the_builds_variables_are_only_defaults(chats):
    text = tokenizer_of(chats).apply_chat_template(CHATS[0], tokenize=False, note="other")
    assert text.startswith("\nother[None, True]<|endoftext|>")


def test_a_dataset_serves_as_the_tokenizer_of_another_build(chats, tmp_path):
    again = build_chats(tmp_path, tokenizer=chats, chat_template=None)
    assert_serves_the_stored_ids(tokenizer_of(chats), again, tmp_path)


def test_the_template_survives_object_storage_and_repacking(chats, tmp_path, bucket):
    packprep.build(chats, f"{bucket.url}/copy", seq_len=100)
    assert_serves_the_stored_ids(tokenizer_of(f"{bucket.url}/copy"), chats, tmp_path)


@pytest.mark.filterwarnings("ignore:These datasets' rows differ")
def test_chats_decide_beside_text_and_different_templates_give_none(chats, tmp_path):
    text, _ = build(tmp_path / "text", ["a row"], eos_token="<|im_start|>")
    assert (tokenizer_of(text).eos_token, tokenizer_of(text).chat_template) == (
        "<|im_start|>",
        None,
    )
    packprep.build([text, chats], tmp_path / "merged", seq_len=128, tokenizer=TINY)
    assert_serves_the_stored_ids(tokenizer_of(tmp_path / "merged"), chats, tmp_path)
    parts = [packprep.PackedArrowDataset(path) for path in (text, chats)]
    mixed = packprep.mix(parts, [1, 1])
    assert_serves_the_stored_ids(mixed.tokenizer(), chats, tmp_path)

    other = build_chats(tmp_path / "other", CHATML, template_var={})
    packprep.build([other, chats], tmp_path / "both", seq_len=128)
    with pytest.warns(UserWarning, match="different templates"):
        assert tokenizer_of(tmp_path / "both").chat_template is None


def test_an_old_dataset_gives_its_eos_and_says_that_the_template_is_lost():
    assert tokenizer_of(ROOT / "tests/fixtures/v1/text").eos_token == "<end>"
    with pytest.warns(UserWarning, match="stored none"):
        tokenizer = tokenizer_of(ROOT / "tests/fixtures/v1/chats")
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<end>", None)


def test_ids_without_a_tokenizer_have_none_and_change_nothing(tmp_path):
    out, _ = build(tmp_path, [{"input_ids": [1, 2]}], tokenizer=None)
    with pytest.raises(UsageError, match="without a tokenizer"):
        tokenizer_of(out)
    tokenizer = word_tokenizer()
    make_servable(packprep.PackedArrowDataset(out), tokenizer, tiny_model())
    assert tokenizer.eos_token == "<eos>"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_an_edited_file_is_refused(chats, tmp_path, capsys, name):
    path = shutil.copytree(chats, tmp_path / "copy") / name
    path.write_text(path.read_text().replace("im_end", "im_END"))
    with pytest.raises(PackprepError, match="checksum differs"):
        tokenizer_of(path.parent)
    result = call(capsys, "verify", path.parent)
    assert result.status != 0 and name in result.stdout + result.stderr


def test_a_base_model_gets_the_template_and_stops_at_the_end_of_a_turn(chats, tmp_path):
    tokenizer, model = base_tokenizer(), tiny_model()
    model.generation_config.eos_token_id = 7
    for _ in range(2):
        make_servable(packprep.PackedArrowDataset(chats), tokenizer, model)
    assert_serves_the_stored_ids(tokenizer, chats, tmp_path)
    model.save_pretrained(tmp_path)
    stops = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
    assert stops == [END_OF_TEXT, END_OF_TURN, 7]


def test_a_token_that_also_closes_the_reasoning_is_no_stop(tmp_path):
    reasoning = "{% if m.reasoning_content %}{{ m.reasoning_content }}<|im_end|>{% endif %}"
    template = CHATML.replace("{{ m.content }}", reasoning + "{{ m.content }}")
    out = build_chats(tmp_path, template.replace("\n{% endfor", "{{ eos_token }}{% endfor"))
    model = tiny_model()
    model.generation_config.eos_token_id = None
    make_servable(packprep.PackedArrowDataset(out), base_tokenizer(), model)
    assert model.generation_config.eos_token_id == [END_OF_TEXT]


def test_text_leaves_the_trainers_template_alone(tmp_path):
    tokenizer = base_tokenizer()
    tokenizer.chat_template = CHATML
    make_servable(packprep.PackedArrowDataset(build(tmp_path, ["a"])[0]), tokenizer, tiny_model())
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (END_OF_TEXT, CHATML)


def test_another_vocabulary_is_refused(chats, tmp_path):
    dataset = packprep.PackedArrowDataset(chats)
    with pytest.raises(UsageError, match="is not the dataset's"):
        make_servable(dataset, word_tokenizer(), tiny_model())
    (tmp_path / "renamed.json").write_text(TINY.read_text().replace("im_end", "reserved"))
    renamed = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "renamed.json"))
    with pytest.raises(UsageError, match=r"lacks '<\|im_end\|>'"):
        make_servable(dataset, renamed, tiny_model())
    given = dataset.tokenizer()
    make_servable(dataset, given, tiny_model())
    assert_serves_the_stored_ids(given, chats, tmp_path)
    word_tokenizer().save_pretrained(tmp_path / "words")
    rebuilt = packprep.PackedArrowDataset(build(tmp_path, ["t3"], tokenizer=tmp_path / "words")[0])
    make_servable(rebuilt, word_tokenizer(), tiny_model())
    assert rebuilt[0].input_ids.tolist() == word_tokenizer().encode("t3 <eos>")
    larger = base_tokenizer()
    larger.add_tokens(["<new>"])
    make_servable(dataset, larger, tiny_model())
    assert_serves_the_stored_ids(larger, chats, tmp_path)


def test_a_processor_gets_the_template_and_the_builds_image_sizes(tmp_path):
    from PIL import Image

    folder = save_folder("qwen2_5_vl", tmp_path / "model")
    Image.new("RGB", (48, 48)).save(tmp_path / "a.png")
    image = {"type": "image", "path": str(tmp_path / "a.png")}
    messages = [
        {"role": "user", "content": [image]},
        {"role": "assistant", "content": [{"type": "text", "text": "a"}]},
    ]
    options = {"tokenizer": folder, "processor_option": {"max_pixels": 24 * 24}, "seq_len": 256}
    out, _ = build(tmp_path, [{"messages": messages}], **options)
    [(_, ids, _)] = read_segments(out)[0]
    assert reference(folder, messages)["input_ids"][0].tolist() != ids

    processor, model = copy.copy(real_processor(folder)), tiny_model()
    processor.chat_template = None
    make_servable(packprep.PackedArrowDataset(out), processor, model)
    processor.image_processor.save_pretrained(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved/preprocessor_config.json").read_text())
    assert saved["image_processor_type"] == "Qwen2VLImageProcessor"
    processor.image_processor = type(processor.image_processor).from_pretrained(tmp_path / "saved")
    assert processor.apply_chat_template(messages, tokenize=True)[0] == ids
    assert model.generation_config.eos_token_id[0] == token_id("<|im_end|>")
