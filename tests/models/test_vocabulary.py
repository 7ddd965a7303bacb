"""A prepared model refuses another tokenizer's ids, and takes those that mean the same to it."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import packprep
from packprep.errors import UsageError
from tests.building import build
from tests.images.models import vision_model
from tests.models.comparing import assert_equal
from tests.support import segment
from tests.training import prepared_model, real_segments, tiny_model, unpacked_loss

WORDS = [f"w{n}" for n in range(40)]


def save_tokenizer(folder, words=WORDS, added=("</s>", "<reserved>")):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(added))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    wrapped.save_pretrained(folder)
    return folder


def dataset_of(folder, **vocabulary):
    tokenizer = save_tokenizer(folder / "tokenizer", **vocabulary)
    build(folder, ["w1 w2 w3", "w4 w5"], tokenizer=tokenizer, seq_len=16)
    return packprep.PackedArrowDataset(folder / "out")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return dataset_of(tmp_path_factory.mktemp("data"))


def model_with(folder, **vocabulary):
    tiny_model(num_hidden_layers=1).save_pretrained(save_tokenizer(folder, **vocabulary))
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "vocabulary",
    [
        {},
        {"added": ("</s>",)},
        {"added": ("</s>", "<reserved>", "<pad>")},
        {"added": ("</s>", "<tool>")},
    ],
    ids=["the same", "fewer tokens", "more tokens", "a reserved token renamed"],
)
def test_ids_that_mean_the_same_are_taken(dataset, tmp_path, vocabulary):
    model = packprep.prepare(model_with(tmp_path, **vocabulary))
    assert model(**dataset[0].for_transformers()).loss.isfinite()


@pytest.mark.parametrize(
    ("vocabulary", "clash"),
    [
        ({"words": WORDS[::-1]}, "id 0 is 'w0' in the data and 'w39' to the model"),
        ({"added": ("<reserved>", "</s>")}, "id 40 is '</s>' in the data"),
    ],
)
def test_ids_that_mean_something_else_are_refused(dataset, tmp_path, vocabulary, clash):
    model = packprep.prepare(model_with(tmp_path, **vocabulary))
    (loaded,) = packprep.PackedLoader(packprep.mix([dataset], [1]))
    each_way = [
        loaded.for_transformers(model.config),
        loaded.shard(0, 1).for_transformers(),
        packprep.collate_for_transformers([dataset[0], dataset[0]]),
    ]
    for inputs in each_way:
        with pytest.raises(UsageError, match=f"{clash}.*check_tokenizer=False"):
            model(**inputs)
    reference = tiny_model(num_hidden_layers=1)
    rebuilt = dataset_of(tmp_path / "again", **vocabulary)[0]
    for batch, checks in ((rebuilt, True), (loaded, False)):
        loss = packprep.loss(packprep.prepare(model, check_tokenizer=checks), batch)
        assert_equal(loss, unpacked_loss(reference, map(segment, real_segments(batch))))


def test_a_vision_language_model_finds_its_tokenizer_too(dataset, tmp_path):
    vision_model("llava").save_pretrained(save_tokenizer(tmp_path, words=WORDS[::-1]))
    model = packprep.prepare(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path))
    with pytest.raises(UsageError, match="id 0 is 'w0' in the data"):
        model(**dataset[0].for_transformers())


def test_a_compiled_model_compares_outside_its_graph(dataset, tmp_path):
    torch.compiler.reset()
    inputs = dataset[0].for_transformers()
    same = packprep.prepare(model_with(tmp_path / "same"))
    assert torch.compile(same, backend="eager", fullgraph=True)(**inputs).loss.isfinite()
    other = packprep.prepare(model_with(tmp_path / "other", words=WORDS[::-1]))
    with pytest.raises(UsageError, match="is not the model's"):
        torch.compile(other, backend="eager")(**inputs)


def test_without_a_tokenizer_the_config_can_tell(dataset):
    inputs = dataset[0].for_transformers()
    with pytest.raises(UsageError, match="42 tokens, and the model 30 embeddings"):
        prepared_model(vocab_size=30)(**inputs)
    with pytest.raises(UsageError, match="ends its text with id 60"):
        prepared_model(eos_token_id=[2, 60])(**inputs)
    # The embeddings may be padded, or leave out an added token. A default id says nothing.
    for config in ({"vocab_size": 128}, {"vocab_size": 41}, {"eos_token_id": 50_256}):
        assert prepared_model(**config)(**inputs).loss.isfinite()


def test_collate_refuses_rows_of_different_tokenizers(dataset, tmp_path):
    with pytest.raises(UsageError, match="different tokenizers"):
        packprep.collate([dataset[0], dataset_of(tmp_path, words=WORDS[::-1])[0]])
