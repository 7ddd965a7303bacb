"""A Trainer that packs its steps has the run of the same Trainer on padded batches."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from packprep import pack_steps
from packprep.errors import UsageError
from packprep.trainers.built import open_built, pad_pairs
from packprep.trainers.collated import with_labels
from packprep.trainers.plugins import PairsPlugin
from packprep.trainers.settings import LengthLimit
from tests.building import build
from tests.support import segment
from tests.trainers.words import word_tokenizer
from tests.training import flat, labels_of, random_rows, stored, tiny_model, unpacked_loss

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")
# Every document starts with the same prompt.
ROWS = [
    [segment([7] * 4 + piece["ids"], [False] * 4 + piece["mask"]) for piece in row]
    for row in random_rows(9, masked=True)
]
SAMPLES = [{"input_ids": piece["ids"], "labels": labels_of(piece)} for piece in flat(ROWS)]
NO_LIMIT = LengthLimit("max_length", None)
SETTINGS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "num_train_epochs": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "logging_steps": 1,
    "use_cpu": True,
    "disable_tqdm": True,
}


def make_trainer(folder, dataset=SAMPLES, model=None, collator=None, **settings):
    tokenizer = word_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.Trainer(
        model or tiny_model(),
        transformers.TrainingArguments(folder, **SETTINGS | settings),
        train_dataset=dataset,
        data_collator=collator or transformers.DataCollatorForSeq2Seq(tokenizer),
    )


def train(folder, packed, resume=None, **options):
    """The log, the final weights, and the number of tokens in each pass."""
    trainer, sizes = make_trainer(folder, **options), []
    if packed:
        pack_steps(trainer)
        pack_steps(trainer)  # A second call changes nothing.
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda module, args, output: sizes.append(output.shape[:2].numel())
    )
    trainer.train(resume)
    log = [(log["epoch"], log["loss"], log["grad_norm"]) for log in trainer.state.log_history[:-1]]
    return log, torch.cat([p.detach().flatten() for p in trainer.model.parameters()]), sizes


@pytest.fixture(scope="module")
def padded_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("padded"), packed=False)


@pytest.fixture
def paths(tmp_path):
    """The documents, in two built datasets."""

    def store(name, rows):
        return stored(tmp_path / name, [list(map(dict, row)) for row in rows], 48).path

    return [store("a", ROWS[:2]), store("b", ROWS[2:])]


@pytest.mark.parametrize("built", [False, True])
def test_it_has_the_padded_run_in_fewer_passes_and_resumes(tmp_path, padded_run, paths, built):
    dataset = open_built(paths, NO_LIMIT, "samples") if built else SAMPLES
    *expected, padded_sizes = padded_run
    *result, sizes = train(tmp_path / "packed", True, dataset=dataset, save_steps=1)
    assert_close(result, expected, atol=1e-5, rtol=0)
    assert len(sizes) < len(padded_sizes) and max(sizes) <= max(padded_sizes)
    assert sum(sizes) < 2 * sum(len(sample["input_ids"]) for sample in SAMPLES)  # They share.
    checkpoint = str(tmp_path / "packed/checkpoint-1")
    *resumed, _ = train(tmp_path / "resumed", True, checkpoint, dataset=dataset)
    assert_close(resumed, result, atol=0, rtol=0)


def test_a_trainer_that_averages_its_batches_losses_still_does(tmp_path, padded_run):
    def averaging_model():
        model = tiny_model()
        model.accepts_loss_kwargs = False
        return model

    padded, packed = (train(tmp_path, packs, model=averaging_model()) for packs in (False, True))
    assert_close(packed[:2], padded[:2], atol=1e-5, rtol=0)
    assert (padded[1] - padded_run[1]).abs().max() > 1e-3


def test_neftune_s_noise_has_the_size_that_it_has_in_each_padded_batch(tmp_path):
    def largest_noises(packed):
        model, noises = tiny_model(), []
        torch.nn.init.zeros_(model.get_input_embeddings().weight)
        model.model.layers[0].input_layernorm.register_forward_pre_hook(
            lambda module, args: noises.append(args[0].abs().max().item())
        )
        train(tmp_path, packed, model=model, neftune_noise_alpha=5, max_steps=1)
        return noises

    assert largest_noises(True) == pytest.approx(largest_noises(False), rel=0.02)


def test_the_evaluation_of_built_samples_is_the_mean_over_all_targets(tmp_path, paths):
    trainer = make_trainer(tmp_path, open_built(paths, NO_LIMIT, "samples"))
    trainer.eval_dataset = open_built(paths, NO_LIMIT, "samples", evaluation=True)
    pack_steps(trainer)
    truth = unpacked_loss(tiny_model(), flat(ROWS)).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(truth, abs=1e-5)


def test_plain_text_counts_rows_and_a_limit_below_a_sample_is_refused(paths):
    assert len(open_built(paths, NO_LIMIT, None)) == len(ROWS)
    longest = max(len(sample["input_ids"]) for sample in SAMPLES)
    for unit in ("samples", "rows"):
        open_built(paths, LengthLimit("sequence_len", longest), unit)
        with pytest.raises(UsageError, match=f"sequence_len={longest - 1}.* {longest} tokens"):
            open_built(paths, LengthLimit("sequence_len", longest - 1), unit)


@pytest.mark.parametrize("unit", ["samples", "rows"])
def test_a_dataset_that_is_built_to_the_limit_is_taken(tmp_path, unit):
    def opened(name, **options):
        out, _ = build(
            tmp_path / name, [{"input_ids": list(range(1, 21))}], tokenizer=None, **options
        )
        return open_built([out], LengthLimit("sequence_len", 8), unit)

    with pytest.raises(UsageError, match="--max-doc-len 8 and an --overflow"):
        opened("long")
    assert opened("cut", max_doc_len=8, overflow="keep-start").whole[0].input_ids.tolist() == [
        *range(1, 9)
    ]


def test_built_pairs_are_padded_with_the_chosen_sides_first(tmp_path, paths):
    sides = [([5, 6, 7], [0, 0, 1]), ([5, 8], [0, 1]), ([9, 10], [0, 1]), ([9, 11, 12], [0, 1, 1])]
    row = [segment(ids, mask, doc=n // 2) for n, (ids, mask) in enumerate(sides)]
    pairs = [stored(tmp_path / "pairs", [row], 16, kind="preference").path]
    with pytest.raises(UsageError, match="DPO needs pairs"):
        open_built(paths, NO_LIMIT, None, pairs=True)
    with pytest.raises(UsageError, match="Leave batch_unit out"):
        open_built(pairs, NO_LIMIT, "rows", pairs=True)
    batch = with_labels(pad_pairs(list(open_built(pairs, NO_LIMIT, None, pairs=True))))
    assert {name: values.tolist() for name, values in batch.items()} == {
        "input_ids": [[5, 6, 7], [9, 10, 0], [5, 8, 0], [9, 11, 12]],
        "attention_mask": [[1, 1, 1], [1, 1, 0], [1, 1, 0], [1, 1, 1]],
        "labels": [[-100, -100, 7], [-100, 10, -100], [-100, 8, -100], [-100, 11, 12]],
    }


def test_a_collator_that_packs_or_adds_other_inputs_is_refused(tmp_path):
    with pytest.raises(UsageError, match="one sample a row"):
        train(tmp_path, True, collator=transformers.DataCollatorWithFlattening())
    video = {name: torch.ones(1, 2).long() for name in ("input_ids", "labels", "videos")}
    with pytest.raises(UsageError, match="`videos`, which cannot be packed"):
        train(tmp_path, True, collator=lambda samples: video)


def test_scores_of_a_padded_batch_lie_where_its_labels_do(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.ref_model = None
    batch = trainer.data_collator(SAMPLES[:6])
    logits = trainer.model(**batch).logits.roll(1, 1)
    expected = -torch.nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="none")
    PairsPlugin.attach(trainer, takes_images=False)
    assert_close(trainer.score_padded(trainer.model, batch, ()).logprobs, expected)
