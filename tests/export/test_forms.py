"""Each export, read back by the library that it is for."""

import re
import shutil
import textwrap
import threading

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
import trl

import packprep
from packprep.export import arrays
from packprep.export.forms import FORMS
from tests.building import build, chatml, expected_documents, random_texts, read_sequences, turns
from tests.cli.calling import call
from tests.support import segment, write_dataset
from tests.trainers.test_trainers import ONE_STEP, ROWS, assert_takes_the_unpacked_step
from tests.trainers.words import word_tokenizer
from tests.training import flat, labels_of, tiny_model


@pytest.fixture(autouse=True)
def _few_rows_at_once(monkeypatch, tmp_path):
    monkeypatch.setattr(arrays, "_TOKENS_AT_ONCE", 70)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def source(tmp_path):
    return write_dataset(tmp_path / "data", ROWS, 32, rows_per_shard=3, align=4)


@pytest.fixture
def export(capsys, tmp_path):
    return lambda source, to: call(capsys, "export", source, "-o", tmp_path / "export", "--to", to)


def parquet(tmp_path):
    return pq.read_table(tmp_path / "export").to_pylist()


def joined(row):
    return {
        "input_ids": flat(piece["ids"] for piece in row),
        "labels": flat(map(labels_of, row)),
        "position_ids": flat(range(len(piece["ids"])) for piece in row),
    }


def test_the_rows_form_has_each_row_with_its_lengths(source, export, tmp_path):
    assert export(source, "rows").status == 0
    expected = [joined(row) | {"seq_lengths": [len(piece["ids"]) for piece in row]} for row in ROWS]
    assert pq.read_table(tmp_path / "export").drop("inputs_embeds").to_pylist() == expected


def test_the_documents_form_has_each_segment_with_its_doc_id(source, export, tmp_path):
    assert export(source, "documents").status == 0
    assert parquet(tmp_path) == [
        {"input_ids": p["ids"], "labels": labels_of(p), "doc_id": p["doc"], "doc_offset": 0}
        for p in flat(ROWS)
    ]


@pytest.mark.parametrize(
    ("to", "forgotten"), [("rows", ""), ("rows", "padding_free=True,"), ("documents", "")]
)
def test_the_printed_settings_take_the_unpacked_step(
    source, export, tmp_path, monkeypatch, to, forgotten
):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    lines = [line for line in export(source, to).stdout.splitlines() if line.startswith("    ")]
    step = ONE_STEP | {"per_device_train_batch_size": 32, "output_dir": tmp_path, "bf16": False}
    code = textwrap.dedent("\n".join(lines)).replace("SFTConfig(", "SFTConfig(**step,")
    names = {"datasets": datasets, "trl": trl, "step": step}
    exec(code.replace(forgotten, ""), names)
    arguments = {name: names[name] for name in ("args", "train_dataset")}
    trainer = trl.SFTTrainer(tiny_model(), processing_class=word_tokenizer(), **arguments)
    assert_takes_the_unpacked_step(trainer, tiny_model())


def plain_trainer(tmp_path, collator, batch_size, without=()):
    records = datasets.Dataset(pq.read_table(tmp_path / "export").drop(list(without)))
    step = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 1}
    arguments = transformers.TrainingArguments(tmp_path, **ONE_STEP | step)
    return transformers.Trainer(tiny_model(), arguments, collator, records)


def test_a_plain_trainer_takes_the_unpacked_step_on_documents(source, export, tmp_path):
    export(source, "documents")
    collator = transformers.DataCollatorForSeq2Seq(word_tokenizer())
    assert_takes_the_unpacked_step(plain_trainer(tmp_path, collator, 64), tiny_model())


@pytest.mark.parametrize("to", ["rows", "megatron-bridge"])
def test_a_plain_trainer_fails_on_packed_rows(source, export, tmp_path, to):
    export(source, to)
    for collator in (
        transformers.default_data_collator,
        transformers.DataCollatorWithPadding(word_tokenizer()),
        transformers.DataCollatorForSeq2Seq(word_tokenizer()),
        transformers.DataCollatorForLanguageModeling(word_tokenizer(), mlm=False),
    ):
        with pytest.raises(ValueError, match=r"inputs_embeds|dimensions 'str'"):
            plain_trainer(tmp_path, collator, 1).train()


def test_without_the_guard_a_plain_trainer_would_leak(source, export, tmp_path):
    export(source, "rows")
    collator = transformers.DataCollatorForSeq2Seq(word_tokenizer())
    trainer = plain_trainer(tmp_path, collator, 8, without=["inputs_embeds", "position_ids"])
    with pytest.raises(AssertionError):
        assert_takes_the_unpacked_step(trainer, tiny_model())


@pytest.mark.parametrize(
    ("align", "input_ids", "loss_mask", "starts"),
    [
        (1, [1, 2, 3, 4, 5, 6], [0, 1, 1, 0, 1, 0], [0, 4]),
        (2, [1, 2, 3, 4, 9, 5, 6, 9], [0, 1, 1, 0, 0, 1, 0, 0], [0, 5]),
    ],
)
def test_megatron_bridge_gets_shifted_masks(export, tmp_path, align, input_ids, loss_mask, starts):
    """A segment of one token is left out, and so is a row that has no other."""
    row = [segment([1, 2, 3, 4], [0, 0, 1, 1]), [7], [5, 6]]
    source = write_dataset(tmp_path / "data", [row, [[8]], row], 8, align=align, eos_id=9)
    assert f"pad_seq_to_mult={align}" in export(source, "megatron-bridge").stdout
    expected = {"input_ids": input_ids, "loss_mask": loss_mask, "seq_start_id": starts}
    assert pq.read_table(tmp_path / "export", columns=list(expected)).to_pylist() == [expected] * 2


def test_llamafactory_gets_each_segment_alone(source, export, tmp_path):
    assert export(source, "llamafactory-documents").status == 0
    assert list(datasets.load_from_disk(tmp_path / "export")) == [
        {"input_ids": p["ids"], "attention_mask": [1] * len(p["ids"]), "labels": labels_of(p)}
        for p in flat(ROWS)
    ]


def test_llamafactory_gets_padded_rows_with_numbered_segments(source, export, tmp_path):
    assert "cutoff_len: 32" in export(source, "llamafactory").stdout
    for found, row in zip(datasets.load_from_disk(tmp_path / "export"), ROWS, strict=True):
        numbers = flat([n] * len(piece["ids"]) for n, piece in enumerate(row, 1))
        assert found == {
            name: values + [-100 if name == "labels" else 0] * (40 - len(values))
            for name, values in (joined(row) | {"attention_mask": numbers}).items()
        }


def megatron_documents(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    files = IndexedDataset(str(tmp_path / "export/text_document"))
    assert files.document_indices.tolist() == list(range(len(files) + 1))
    return [files[n].tolist() for n in range(len(files))]


@pytest.mark.filterwarnings("ignore")
def test_megatron_gets_split_documents_whole_and_in_order(export, tmp_path):
    texts = [*random_texts(20, mean=30), "", "last"]
    out, stats = build(tmp_path, texts, workers=1)
    assert stats["segments"] > len(texts)
    assert "--dataloader-inter-document-masking --eod-mask-loss" in export(out, "megatron").stdout
    assert megatron_documents(tmp_path) == list(expected_documents(texts).values())


@pytest.mark.filterwarnings("ignore")
def test_megatron_gets_ids_that_need_more_than_16_bits(export, tmp_path):
    write_dataset(tmp_path / "data", [[[70_000, 0], [3, 4, 0]]], 8)
    assert export(tmp_path / "data", "megatron").status == 0
    assert megatron_documents(tmp_path) == [[70_000, 0], [3, 4, 0]]


@pytest.mark.parametrize(("last", "status"), [(9, 0), (8, 2)])
def test_ids_without_a_tokenizer_need_one_end_token_for_megatron(export, tmp_path, last, status):
    records = [{"input_ids": [1, 2, 9]}, {"input_ids": [3, last]}]
    result = export(build(tmp_path, records, tokenizer=None, workers=1)[0], "megatron")
    assert result.status == status and ("join or cut" in result.stderr) == bool(status)


def test_kept_columns_are_exported_or_named(export, tmp_path, capsys):
    records = [{"text": text, "score": n / 2} for n, text in enumerate(random_texts(5, mean=3))]
    out, _ = build(tmp_path, records, keep_column=["score"], workers=1)
    export(out, "documents")
    assert {row["doc_id"]: row["score"] for row in parquet(tmp_path)} == {
        n: n / 2 for n in range(5)
    }
    result = call(capsys, "export", out, "-o", tmp_path / "other", "--to", "llamafactory")
    assert "left out: score" in result.stderr


def test_shared_prefixes_are_written_out_or_refused(export, tmp_path, capsys):
    chats = [{"messages": turns("the river " * 9, "a row", "of", f"{n}")} for n in range(4)]
    options = dict(train_on="each", share_prefixes=True, chat_template=chatml(tmp_path))
    out, stats = build(tmp_path, chats, seq_len=256, workers=1, **options)
    assert stats["tokens"]["shared"] > 0
    assert "no place for shared prefixes" in export(out, "rows").stderr
    packprep.build(out, tmp_path / "new", seq_len=256)
    assert call(capsys, "export", tmp_path / "new", "-o", tmp_path / "b", "--to", "rows")[0] == 0
    export(out, "documents")
    expected = [segment(ids, mask) for _, ids, mask in flat(read_sequences(out).values())]
    found = [(row["input_ids"], row["labels"]) for row in parquet(tmp_path)]
    assert sorted(found) == sorted((piece["ids"], labels_of(piece)) for piece in expected)


@pytest.mark.parametrize(
    ("row", "kind", "to", "message"),
    [
        ([segment([1, 2], doc=0)] * 2, "preference", "rows", "rejected or undesirable"),
        ([segment([1, 2], desirable=False)], "chat", "documents", "rejected or undesirable"),
        ([segment([1, 2, 0], [0, 0, 1])], "chat", "megatron", "no loss mask"),
        ([segment([1, 2])], "text", "megatron", "join or cut"),
        ([segment([1, 0, 2, 0])], "text", "megatron", "join or cut"),
    ],
)
def test_what_the_target_would_train_wrongly_is_refused(export, tmp_path, row, kind, to, message):
    result = export(write_dataset(tmp_path / "data", [row], 8, kind=kind), to)
    assert result.status == 2 and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    if to == "megatron":
        assert "--to megatron-bridge" in result.stderr
        assert export(tmp_path / "data", "megatron-bridge").status == 0
        assert parquet(tmp_path)[0]["input_ids"] == row[0]["ids"]


def test_a_dataset_is_exported_from_object_storage(source, export, tmp_path, bucket):
    for file in source.iterdir():
        (bucket.url / file.name).write_bytes(file.read_bytes())
    assert export(bucket.url, "rows").status == 0
    assert [row["labels"] for row in parquet(tmp_path)] == [joined(row)["labels"] for row in ROWS]


def test_a_folder_in_use_is_left_alone(source, export, tmp_path):
    assert export(source, "rows").status == 0
    assert "exists already" in export(source, "documents").stderr
    assert "seq_lengths" in parquet(tmp_path)[0]


def test_a_damaged_shard_leaves_no_export(source, export, tmp_path):
    shard = sorted(source.glob("shard-*"))[-1]
    ids = b"".join(n.to_bytes(2, "little") for n in ROWS[-1][0]["ids"])
    shard.write_bytes(shard.read_bytes().replace(ids, bytes(len(ids))))
    assert "damaged" in export(source, "rows").stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_shards_that_finish_out_of_order_keep_their_places(export, tmp_path, monkeypatch):
    source = write_dataset(tmp_path / "data", [[[n, 0]] for n in range(12)], 8, rows_per_shard=1)
    load, last_began = arrays.load_shard, threading.Event()

    def load_the_first_last(folder, info, columns):
        if info.name.endswith("11.arrow"):
            last_began.set()
        assert not info.name.endswith("00.arrow") or last_began.wait(30)
        return load(folder, info, columns)

    monkeypatch.setattr(arrays, "load_shard", load_the_first_last)
    monkeypatch.setattr(pa, "cpu_count", lambda: 64)
    assert export(source, "llamafactory-documents").status == 0
    records = datasets.load_from_disk(tmp_path / "export")
    assert [record["input_ids"][0] for record in records] == list(range(12))


@pytest.mark.filterwarnings("ignore")
def test_the_advice_on_end_tokens_gives_megatron_whole_documents(export, tmp_path):
    texts = random_texts(6, mean=90)
    out, _ = build(tmp_path / "cut", texts, overflow="keep-start")
    assert "--overflow split" in export(out, "megatron").stderr
    assert export(build(tmp_path / "split", texts, overflow="split")[0], "megatron").status == 0
    assert megatron_documents(tmp_path) == list(expected_documents(texts).values())

    shutil.rmtree(tmp_path / "export")
    out, _ = build(tmp_path / "ids", [{"input_ids": [11, 12, 13]}])
    eos = int(re.search(r"ids with (\d+),", export(out, "megatron").stderr)[1])
    out, _ = build(tmp_path / "ended", [{"input_ids": [11, 12, eos]}])
    assert export(out, "megatron").status == 0
    assert megatron_documents(tmp_path) == [[11, 12, eos]]


def test_held_out_documents_are_exported_apart(export, tmp_path, capsys):
    out, _ = build(tmp_path, random_texts(9, mean=3), validation=2)
    assert f"{out / 'validation'} is a dataset of its own" in export(out, "documents").stderr
    call(capsys, "export", out / "validation", "-o", tmp_path / "held", "--to", "documents")
    assert (len(parquet(tmp_path)), len(pq.read_table(tmp_path / "held"))) == (7, 2)


def test_a_kept_column_with_a_trainers_name_can_be_renamed(export, tmp_path):
    for name, status in [("seq_lengths", 2), ("size", 0)]:
        out, _ = build(tmp_path / name, [{"text": "a row", name: 5}], keep_column=[name])
        result = export(out, "documents")
        assert result.status == status and ("Rename it" in result.stderr) == bool(status)
    assert parquet(tmp_path)[0]["size"] == 5


def test_the_command_offers_every_form(source, export):
    assert set(FORMS) <= set(re.findall(r"[\w-]+", export(source, "none").stderr))
