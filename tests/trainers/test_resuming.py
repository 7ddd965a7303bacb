"""Trainers that resume by counting their steps."""

import json
import shutil

import pytest
import transformers
from torch.utils.data import Subset

import packprep
from packprep.trainers.built import open_built
from packprep.trainers.plugins import SupervisedPlugin
from packprep.trainers.resuming import PackprepResumeCheck
from packprep.trainers.settings import LengthLimit
from tests.loader.runs import write_named
from tests.support import segment
from tests.training import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")
SETTINGS = {"max_steps": 9, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
SETTINGS |= {"save_steps": 2, "use_cpu": True, "bf16": False, "disable_tqdm": True}


def write(folder, order):
    """Document n is a row whose tokens are all n + 1."""
    return write_named(folder, [[segment([n + 1] * 3, doc=n)] for n in order], 8, eos_id=None)


def train(kind, data, output, checkpoint=None, exclude=(), model=None, **settings):
    """The documents that the model was shown, in order."""
    model, shown = packprep.prepare(model or tiny_model()), []
    dataset = packprep.PackedArrowDataset(data, exclude=exclude)
    if kind == "trl":
        import trl  # Here, since scripts/test-oldest runs this folder without it.

        from packprep.trl import SFTTrainer
        from tests.trainers.words import word_tokenizer

        config = trl.SFTConfig(output, gradient_checkpointing=False, **SETTINGS | settings)
        with pytest.MonkeyPatch.context() as patch:  # These rows come from no tokenizer.
            patch.setattr("packprep.trainers.transformers.compare_tokenizers", lambda *_: ([], []))
            patch.setattr("packprep.trl.built.make_servable", lambda *_: None)
            trainer = SFTTrainer(
                model, args=config, train_dataset=dataset, processing_class=word_tokenizer()
            )
    else:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(output, **SETTINGS | settings),
            train_dataset=Subset(dataset, range(len(dataset))) if kind == "subset" else dataset,
            data_collator=packprep.collate_for_transformers,
        )
    if kind == "plugin":
        trainer.remove_callback(PackprepResumeCheck)  # ms-swift replaces the default callbacks.
        trainer.train_dataset = open_built([data], LengthLimit("max_length", None), None)
        SupervisedPlugin.attach(trainer, takes_images=False)
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: shown.extend((inputs[0].unique() - 1).tolist())
    )
    trainer.train(checkpoint and str(checkpoint))
    return [doc for doc in shown if doc >= 0]


def edit_state(checkpoint, folder, change):
    path = shutil.copytree(checkpoint, folder) / "trainer_state.json"
    state = json.loads(path.read_text())
    change(state["stateful_callbacks"])
    path.write_text(json.dumps(state))
    return folder


@pytest.mark.parametrize("kind", ["trl", "plain", "subset", "plugin"])
def test_another_dataset_is_refused_and_the_same_rows_resume_anywhere(tmp_path, kind):
    whole = train(kind, write(tmp_path / "data", range(12)), tmp_path / "run")
    checkpoint = tmp_path / "run/checkpoint-2"
    rebuilt = write(tmp_path / "rebuilt", range(11, -1, -1))
    with pytest.raises(packprep.PackprepError, match="saved for another dataset"):
        train(kind, rebuilt, tmp_path / "other", checkpoint)
    same = write(tmp_path / "same", range(12))
    assert train(kind, same, tmp_path / "again", checkpoint) == whole[4:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A dataset, what a run without document 7 was shown, and a checkpoint after two steps."""
    folder = tmp_path_factory.mktemp("run")
    data = write(folder / "data", range(12))
    return data, train("trl", data, folder, exclude=["d7"], max_steps=12), folder / "checkpoint-2"


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"seed": 1}, "seed: 42, now 1"), ({"gradient_accumulation_steps": 3}, "step: 2, now 3")],
)
def test_settings_that_change_the_order_are_refused(run, tmp_path, change, cause):
    with pytest.raises(packprep.PackprepError, match=cause):
        train("trl", run[0], tmp_path, run[2], **change)


def test_a_new_run_from_the_checkpoint_takes_other_data_and_settings(run, tmp_path):
    other, settings = write(tmp_path / "other", range(20, 32)), {"seed": 1, "max_steps": 6}
    with pytest.raises(
        packprep.PackprepError, match="new run that has the checkpoint as its model"
    ):
        train("trl", other, tmp_path, run[2], **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(run[2])
    assert sorted(train("trl", other, tmp_path, model=model, **settings)) == list(range(20, 32))


def test_a_takedown_is_remembered_and_may_grow(run, tmp_path):
    data, whole, checkpoint = run
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    settings |= {"max_steps": 12, "restore_callback_states_from_checkpoint": True}
    shown = train("trl", data, tmp_path / "a", checkpoint, exclude=["d3"], **settings)
    last_epoch = [doc for doc in range(12) if doc not in (3, 7)]
    assert not {3, 7} & {*shown} and sorted(shown[-10:]) == last_epoch and 3 in whole
    shown = train("trl", data, tmp_path / "b", tmp_path / "a/checkpoint-6", **settings)
    assert sorted(shown) == last_epoch


def test_a_checkpoint_without_a_note_resumes_unless_its_epoch_shows_a_change(run, tmp_path):
    data, whole, checkpoint = run
    old = edit_state(checkpoint, tmp_path / "old", lambda notes: notes.pop("PackprepResumeCheck"))
    shown = train("trl", data, tmp_path / "a", old, exclude=["d7"], max_steps=12)
    assert len(shown) >= 18 and shown == whole[-len(shown) :]
    with pytest.raises(packprep.PackprepError, match=r"epoch 0\.3333, .* epoch 0\.25"):
        train("trl", write(tmp_path / "longer", range(16)), tmp_path / "b", old)


def test_ignore_data_skip_starts_an_epoch_of_other_data(run, tmp_path):
    other = write(tmp_path / "other", range(20, 32))
    shown = train("trl", other, tmp_path / "a", run[2], ignore_data_skip=True, max_steps=8)
    assert sorted(shown) == list(range(20, 32))


def test_a_step_may_be_divided_anew_where_the_last_batch_is_short(tmp_path):
    data, sizes = write(tmp_path / "data", range(21)), {"max_steps": 6, "save_steps": 3}
    large = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    whole = train("plain", data, tmp_path / "a", **sizes | large)
    small = sizes | {"per_device_train_batch_size": 2}
    resumed = train("plain", data, tmp_path / "b", tmp_path / "a/checkpoint-3", **small)
    assert sorted(resumed) == sorted(whole[12:])


def test_a_damaged_note_is_refused(run, tmp_path):
    def forget_exclusions(notes):
        notes["PackprepResumeCheck"]["excluded"] = []

    with pytest.raises(packprep.PackprepError, match=r"trainer_state\.json is damaged"):
        train("trl", run[0], tmp_path, edit_state(run[2], tmp_path / "bad", forget_exclusions))
