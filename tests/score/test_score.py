"""`packprep score`, against the model run on each sequence alone."""

import json
import shutil
from itertools import count, pairwise

import peft
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import packprep
from packprep.formats.manifest import read_manifest
from packprep.score import tasks
from packprep.score.model import Scorer
from tests.building import (
    build,
    build_in_pieces,
    chatml,
    faults_in,
    random_chats,
    random_pairs,
    random_texts,
    read_rows,
    stored_bytes,
    tiny,
    write_jsonl,
)
from tests.cli.calling import call
from tests.images.models import Example, vision_model, write_chats
from tests.images.tiny import reference, save_folder
from tests.parallel.processes import in_new_process
from tests.score.ranks import run_on_ranks
from tests.support import ROOT, sweep
from tests.training import real_segments, tiny_model

BATCH_TOKENS = 512


def save_model(folder, model_type="llama", **settings):
    model = tiny_model(model_type, **{"vocab_size": tiny().get_vocab_size()} | settings).eval()
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module", autouse=True)
def _several_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "BATCH_TOKENS", BATCH_TOKENS)
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two models, and pairs in several shards, aligned, with shared prefixes and some held out."""
    folder = tmp_path_factory.mktemp("score")
    save_model(folder / "model")
    save_model(folder / "other", initializer_range=0.1)
    source = write_jsonl(folder / "pairs.jsonl", random_pairs(24))
    options = {"share_prefixes": True, "validation": 3, "align": 4, "strict": False}
    build_in_pieces(source, folder / "pairs", seq_len=256, chat_template=chatml(folder), **options)
    return folder


@pytest.fixture(scope="module")
def model(home):
    return transformers.AutoModelForCausalLM.from_pretrained(home / "model")


@pytest.fixture
def score(home, capsys):
    def run(dataset, new, *flags, model=home / "model"):
        return call(capsys, "score", dataset, "-o", new, "--model", model, *flags)

    return run


@pytest.fixture
def scored(home, score):
    if not (home / "scored").exists():
        assert score(home / "pairs", home / "scored").status == 0
    return home / "scored"


def logprobs_alone(model, ids, **inputs):
    with torch.no_grad():
        logits = model(**{"input_ids": torch.tensor([ids])} | inputs).logits[0, :-1]
    return [0, *logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()]


def assert_scores(folder, model, column="ref_logprobs"):
    """Reads the shards with plain pyarrow."""
    for row in read_rows(folder):
        sequences = []
        for index, (start, stop) in enumerate(pairwise(row["cu_seqlens"])):
            prefix = row["prefix_lengths"][index] if "prefix_lengths" in row else 0
            shared = sequences[index - row["prefix_parents"][index]][:prefix] if prefix else []
            sequences.append(shared + row["input_ids"][start:stop])
            expected = torch.tensor(logprobs_alone(model, sequences[-1])[prefix:]).float()
            if "loss_mask" in row:
                expected *= torch.tensor(row["loss_mask"][start:stop])
            stored = torch.tensor(row[column][start:stop])
            torch.testing.assert_close(stored, expected, atol=1e-4, rtol=1e-4)
            assert torch.equal(stored == 0, expected == 0)
    assert faults_in(folder) == []


def without(column, rows):
    return [{name: values for name, values in row.items() if name != column} for row in rows]


def test_the_same_rows_get_the_models_scores(home, scored, model, capsys):
    assert len(read_manifest(scored).shards) > 1
    for part in ("", "validation"):
        assert_scores(scored / part, model)
        assert without("ref_logprobs", read_rows(scored / part)) == read_rows(home / "pairs" / part)
    (column,) = json.loads((scored / "manifest.json").read_text())["kept_columns"]
    assert column["scored_by"]["name"] == str(home / "model")
    assert f"ref_logprobs, by {home / 'model'} in float32" in call(capsys, "stats", scored).stdout
    assert call(capsys, "show", scored, "--row", 0).status == 0
    assert stored_bytes(scored).keys() == stored_bytes(home / "pairs").keys()


@pytest.mark.parametrize(
    "name",
    sweep(["v1/text", "v1/pairs", "v1/labelled", "v2/weights", "v2/prefixes", "v3/chats"], 2),
)
def test_datasets_of_earlier_releases(name, score, model, tmp_path, monkeypatch):
    old = ROOT / "tests/fixtures" / name
    assert score(old, tmp_path).status == 0
    assert_scores(tmp_path, model)
    assert without("ref_logprobs", read_rows(tmp_path)) == read_rows(old)
    # The stored checksums serve, so no file is read whole to compute them.
    monkeypatch.delattr("packprep.formats.checksums.ChecksumList.recompute")
    dataset = packprep.PackedArrowDataset(tmp_path, shared_prefixes=True)
    for options in ({}, {"samples_per_step": 2}):
        assert list(packprep.PackedLoader(dataset, **options))


@pytest.mark.parametrize("family", sweep(["qwen2_vl", "gemma3", "idefics3"], 3))
def test_images(family, score, tmp_path):
    example, model = Example(family, tmp_path), vision_model(family)
    model.save_pretrained(example.folder)
    assert score(tmp_path / "out", tmp_path / "new", model=example.folder).status == 0
    for row in read_rows(tmp_path / "new"):
        spans = pairwise(row["cu_seqlens"])
        for inputs, (start, stop) in zip(example.inputs(row["doc_ids"]), spans, strict=True):
            expected = torch.tensor(logprobs_alone(model, row["input_ids"][start:stop], **inputs))
            expected *= torch.tensor(row["loss_mask"][start:stop])
            assert row["ref_logprobs"][start:stop] == pytest.approx(expected.tolist(), abs=1e-4)
    assert faults_in(tmp_path / "new") == []


@pytest.mark.parametrize("family", sweep(["qwen2_5_vl", "gemma3", "smolvlm"], 3))
def test_pairs_that_share_their_images(family, score, tmp_path):
    _, chats = write_chats(tmp_path / "data")
    rejected = [{"role": "assistant", "content": [{"type": "text", "text": "Dog"}]}]
    pairs = [{"prompt": chat[:-1], "chosen": chat[-1:], "rejected": rejected} for chat in chats]
    folder, model = save_folder(family, tmp_path / "model"), vision_model(family)
    model.save_pretrained(folder)
    options = {"tokenizer": folder, "engine": "hf", "seq_len": 2000, "workers": 1}
    source = write_jsonl(tmp_path / "data/pairs.jsonl", pairs)
    assert packprep.build(source, tmp_path / "out", share_prefixes=True, **options)["tokens"][
        "shared"
    ]
    assert score(tmp_path / "out", tmp_path / "new", model=folder).status == 0
    for row in read_rows(tmp_path / "new"):
        for index, (start, stop) in enumerate(pairwise(row["cu_seqlens"])):
            pair = pairs[row["doc_ids"][index]]
            inputs = reference(folder, pair["prompt"] + pair[("chosen", "rejected")[index % 2]])
            prefix = row["prefix_lengths"][index]
            alone = logprobs_alone(model, inputs["input_ids"][0].tolist(), **inputs)
            expected = torch.tensor(alone[prefix : prefix + stop - start])
            expected *= torch.tensor(row["loss_mask"][start:stop])
            assert row["ref_logprobs"][start:stop] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:These datasets' rows differ")
def test_scores_neither_limit_sharing_nor_stay_in_a_prefix(home, score, model, tmp_path, capsys):
    """Each turn is a sequence, whose prefix the sequence before it trains."""
    options = {"train_on": "each", "share_prefixes": True, "chat_template": chatml(tmp_path)}
    out, _ = build(tmp_path, random_chats(8), seq_len=256, **options)
    new = tmp_path / "new"
    assert score(out, new).status == 0

    repacking = {"seq_len": 200, "share_prefixes": True}
    expected = packprep.build(out, tmp_path / "plain", **repacking)["tokens"]["shared"]
    assert packprep.build(new, tmp_path / "again", **repacking)["tokens"]["shared"] == expected > 0
    packprep.build(new, tmp_path / "whole", seq_len=256)
    for name in ("again", "whole"):
        assert_scores(tmp_path / name, model)
        assert read_manifest(tmp_path / name).kept_columns == read_manifest(new).kept_columns

    def batches(*folders, **options):
        datasets = [packprep.PackedArrowDataset(f, shared_prefixes=True) for f in folders]
        mixed = packprep.mix(datasets, [1, 1]) if len(folders) > 1 else datasets[0]
        return list(packprep.PackedLoader(mixed, **options))

    def tokens(*folders):
        return sum(len(batch.input_ids) for batch in batches(*folders, samples_per_step=4))

    assert tokens(new) == tokens(out)
    assert tokens(new, tmp_path / "again") == tokens(out, tmp_path / "plain")
    prepared = packprep.prepare(transformers.AutoModelForCausalLM.from_pretrained(home / "model"))
    for options in ({}, {"samples_per_step": 1}, {"samples_per_step": 4, "max_tokens": 200}):
        for batch in batches(new, **options) + batches(new, tmp_path / "whole", **options):
            expected = packprep.token_logprobs(prepared, batch)
            torch.testing.assert_close(batch.columns["ref_logprobs"], expected, atol=1e-4, rtol=0)

    assert call(capsys, "export", new, "-o", tmp_path / "files", "--to", "documents").status == 0
    for record in pq.read_table(*(tmp_path / "files").glob("*.parquet")).to_pylist():
        assert [s != 0 for s in record["ref_logprobs"]] == [t != -100 for t in record["labels"]]


def test_repacking_may_not_change_what_a_score_follows(score, scored, model, tmp_path):
    split, _ = build(tmp_path / "split", random_texts(8), seq_len=32)
    whole, _ = build(tmp_path / "whole", random_texts(8), seq_len=256)
    for out in (split, whole):
        assert score(out, out / "scored").status == 0
    for dataset, options in [
        (split / "scored", {"seq_len": 64}),
        (whole / "scored", {"seq_len": 32}),
        (whole / "scored", {"seq_len": 256, "strategy": "concat"}),
        (scored, {"seq_len": 100, "overflow": "keep-end"}),
    ]:
        with pytest.raises(packprep.PackprepError, match="cut at other places"):
            packprep.build(dataset, tmp_path / "refused", **options)
    for dataset, options in [
        (split / "scored", {"seq_len": 64, "max_doc_len": 32}),
        (whole / "scored", {"seq_len": 32, "overflow": "keep-start"}),
    ]:
        packprep.build(dataset, tmp_path / "taken", overwrite=True, **options)
        assert_scores(tmp_path / "taken", model)


def test_a_second_column_from_an_adapter(home, score, scored, model, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(home / "model")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    new = tmp_path / "new"
    assert score(scored, new, "--column", "tuned", model=tmp_path / "lora").status == 0
    assert_scores(new, adapted, "tuned")
    assert without("tuned", read_rows(new)) == read_rows(scored)
    assert all(row["tuned"] != row["ref_logprobs"] for row in read_rows(new))

    # The same weights under another scale are another model.
    config.lora_alpha *= 2
    config.save_pretrained(tmp_path / "lora")
    assert "--overwrite" in score(scored, new, "--column", "tuned", model=tmp_path / "lora").stderr


def test_two_models_scores_are_not_joined(home, score, scored, tmp_path):
    assert score(home / "pairs", tmp_path / "new", model=home / "other").status == 0
    folders = [scored, tmp_path / "new"]
    with pytest.raises(packprep.PackprepError, match="the same --model"):
        packprep.build(folders, tmp_path / "merged", seq_len=512)
    with pytest.raises(packprep.PackprepError, match="the same --model"):
        datasets = [packprep.PackedArrowDataset(f, shared_prefixes=True) for f in folders]
        packprep.mix(datasets, [1, 1])
    with pytest.raises(packprep.PackprepError, match="lacks the scores"):
        packprep.build([scored, home / "pairs"], tmp_path / "merged", seq_len=512)


def assert_mixed_scores(folders, model):
    mixed = packprep.mix(map(packprep.PackedArrowDataset, folders), None)
    (batch,) = packprep.PackedLoader(mixed, len(mixed))
    assert set(batch.source_ids.tolist()) == {0, 1}
    sequences = real_segments(batch)
    expected = [score for ids in sequences for score in logprobs_alone(model, ids)]
    assert batch.columns["ref_logprobs"].tolist() == pytest.approx(expected, abs=1e-4)


def test_each_refusal_of_scores_leads_to_the_right_ones(score, model, tmp_path):
    a, b = (build(tmp_path / str(seed), random_texts(3, seed), seq_len=128)[0] for seed in (0, 1))
    scored_a, scored_b, joined = (tmp_path / name for name in ("a", "b", "joined"))
    score(a, scored_a)
    with pytest.raises(packprep.PackprepError, match=f"Run `packprep score` on {b} too"):
        assert_mixed_scores([scored_a, b], model)
    score(b, scored_b, "--dtype", "bfloat16")
    with pytest.raises(packprep.PackprepError, match="all with the same --model and --dtype"):
        assert_mixed_scores([scored_a, scored_b], model)
    score(b, scored_b, "--overwrite")
    assert_mixed_scores([scored_a, scored_b], model)

    with pytest.raises(packprep.PackprepError, match=r"without scores, and run `packprep score`"):
        packprep.build([scored_a, b], joined, seq_len=128)
    with pytest.raises(packprep.PackprepError, match="Repack the dataset that it was scored from"):
        packprep.build([scored_a, scored_b], joined, seq_len=16)
    assert packprep.build([a, b], joined, seq_len=16)["documents"]["split"]
    assert score(joined, tmp_path / "new").status == 0
    assert_scores(tmp_path / "new", model)


def interrupt_after(batches, monkeypatch):
    """Returns a counter of the batches that are scored."""
    calls, real = count(), Scorer.score

    def score_or_stop(scorer, batch):
        if next(calls) == batches:
            raise KeyboardInterrupt
        return real(scorer, batch)

    monkeypatch.setattr(Scorer, "score", score_or_stop)
    return calls


def test_it_resumes_with_the_same_bytes(home, score, scored, tmp_path, monkeypatch):
    calls = interrupt_after(3, monkeypatch)
    status, _, err = score(home / "pairs", tmp_path)
    assert status == 130 and "resume" in err and not (tmp_path / "manifest.json").exists()
    next(tmp_path.glob(".packprep-work/score/*/scores")).write_bytes(b"lost in a power cut")
    assert "were done earlier" in score(home / "pairs", tmp_path).stderr
    assert stored_bytes(tmp_path) == stored_bytes(scored)
    shards = [*read_manifest(scored).shards, *read_manifest(scored / "validation").shards]
    # Only the interrupted batch and the damaged one were scored twice.
    assert next(calls) == sum((shard.rows + 1) // 2 for shard in shards) + 2


def test_another_model_uses_no_earlier_score(home, score, model, tmp_path, monkeypatch):
    folder = shutil.copytree(home / "other", tmp_path / "checkpoint")
    interrupt_after(2, monkeypatch)
    assert score(home / "pairs", tmp_path / "new", model=folder).status == 130
    shutil.copy(home / "model/model.safetensors", folder)
    status, _, err = score(home / "pairs", tmp_path / "new", model=folder)
    assert status == 0 and "scores of another model" in err
    assert_scores(tmp_path / "new", model)


def test_an_output_that_exists(home, score, scored, tmp_path):
    new, pairs = shutil.copytree(scored, tmp_path / "new"), home / "pairs"
    moved = shutil.copytree(home / "model", tmp_path / "moved")
    assert "already up to date" in score(pairs, new, model=moved).stderr
    for status, _, err in [
        score(pairs, new, model=home / "other"),
        score(pairs, new, "--dtype", "bfloat16"),
        score(pairs / "validation", new),
    ]:
        assert status == 1 and "--overwrite" in err
    assert "is not empty" in score(pairs, moved).stderr
    for dataset, output in [(new, new), (new, new / "validation"), (new / "validation", new)]:
        assert "is being scored" in score(dataset, output, "--overwrite", "--column", "b").stderr
    assert stored_bytes(new) == stored_bytes(scored)

    assert score(pairs / "validation", new, "--overwrite", "--dtype", "bfloat16").status == 0
    assert faults_in(new) == [] and not (new / "validation").exists()
    assert read_manifest(new).kept_columns[0].scored_by.dtype == "bfloat16"


def test_mistakes_give_one_message_and_leave_nothing(home, score, scored, tmp_path):
    def refused(*flags, dataset=home / "pairs", **model):
        status, out, err = score(dataset, tmp_path / "new", *flags, **model)
        assert status in (1, 2) and not out and not (tmp_path / "new").exists()
        return err

    assert "another as --column" in refused("--column", "loss_mask")
    assert "another as --column" in refused(dataset=scored)
    assert "cannot load the model" in refused(model=tmp_path)

    folder = tmp_path / "model"
    config = save_model(folder, vocab_size=20).config
    assert "20 embeddings" in refused(model=folder)
    save_model(folder, "gpt2", max_position_embeddings=16)
    assert "16 positions" in refused(model=folder)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    assert "does not predict next tokens" in refused(model=folder)
    model = save_model(folder)
    model.model.save_pretrained(folder)
    assert "such as lm_head.weight" in refused(model=folder)
    model.lm_head.weight.data.fill_(torch.nan)
    model.save_pretrained(folder)
    assert "not finite in float32. Check its weights.\n" in refused(model=folder)
    words = Tokenizer(models.WordLevel({f"word{n}": n for n in range(50)}, "word0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    assert "is not the model's" in refused(model=folder)


def test_scores_that_overflow_16_bits_are_right_in_float32(home, score, tmp_path):
    model = save_model(tmp_path / "model")
    model.model.embed_tokens.weight.data *= 1e8
    model.save_pretrained(tmp_path / "model")
    arguments = (home / "pairs/validation", tmp_path / "new", "--dtype")
    assert "try --dtype float32" in score(*arguments, "float16", model=tmp_path / "model").stderr
    assert score(*arguments, "float32", model=tmp_path / "model").status == 0
    assert_scores(tmp_path / "new", model)


def test_object_storage(home, score, scored, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = home / "pairs/validation"
    for name, content in stored_bytes(source).items():
        (bucket.url / "out" / name).write_bytes(content)
    assert score(bucket.url / "out", bucket.url / "new").status == 0
    assert stored_bytes(bucket.url / "new") == stored_bytes(scored / "validation")


def test_ranks_resume_one_process_and_fail_together(home, score, scored, tmp_path, monkeypatch):
    interrupt_after(2, monkeypatch)
    assert score(home / "pairs", tmp_path).status == 130
    command = ["score", home / "pairs", "-o", tmp_path, "--model"]
    commands = [[*command, home / "model"], [*command, home / "other"], [*command, "./absent"]]
    ranks = in_new_process(run_on_ranks, 3, BATCH_TOKENS, commands)
    assert stored_bytes(tmp_path) == stored_bytes(scored)
    assert [[status for status, _ in results] for results in ranks] == [[0, 1, 1]] * 3
    assert ["Scoring" in results[0][1] for results in ranks] == [True, False, False]
