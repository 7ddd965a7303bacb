import json
from functools import partial

import pytest
import transformers

from packprep.errors import UsageError
from tests.images import tiny
from tests.other_trainers import chats as sizes
from tests.other_trainers.chats import run_forked
from tests.other_trainers.job import ACCUMULATION, RATE, ROWS_PER_BATCH, STEPS, make_job

# Unlike a build, Axolotl would not train the line break after an answer's end token.
TEMPLATE = sizes.TEMPLATE.replace("<|im_end|>\\n", "<|im_end|>")
make_chats = partial(sizes.make_chats, template=TEMPLATE)
IMPORTS = ["axolotl.cli.train", "axolotl.train", "axolotl.common.datasets"]
SETTINGS = {
    "plugins": ["packprep.trainers.axolotl.PackprepPlugin"],
    "optimizer": "sgd",
    "lr_scheduler": "constant",
    "warmup_steps": 0,
    "max_grad_norm": 1e9,
    "bf16": False,
    "float32": True,
    "logging_steps": 1,
}


def run_axolotl(config):
    from axolotl.cli.train import do_cli
    from axolotl.utils.chat_templates.base import _CHAT_TEMPLATES

    _CHAT_TEMPLATES["qwen2_vl"] = TEMPLATE  # With images, Axolotl masks prompts only by this name.
    do_cli(config)


def train(chats, name, dataset, **changes):
    settings = SETTINGS | {
        "datasets": [dataset],
        "test_datasets": [dataset | {"split": "train"}],
        "base_model": chats.model,
        "output_dir": str(chats.folder / name),
        "micro_batch_size": sizes.BATCH_SIZE,
        "gradient_accumulation_steps": sizes.ACCUMULATION,
        "num_epochs": sizes.EPOCHS,
        "learning_rate": sizes.RATE,
        "eval_steps": 4,
        "save_steps": 4,
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "dataset_prepared_path": str(chats.folder / f"{name}-prepared"),
        "shuffle_merged_datasets": False,
        "seed": 1,
    }
    if chats.has_images:
        settings |= {"processor_type": "AutoProcessor", "chat_template": "qwen2_vl"}
        settings |= {"skip_prepare_dataset": "rl" not in changes, "remove_unused_columns": False}
    config = chats.folder / f"{name}.yaml"
    config.write_text(json.dumps(settings | changes))
    return run_forked(IMPORTS, chats.folder / name, run_axolotl, str(config))


def own_chats(chats):
    typed = chats.has_images
    path = chats.write("own", lambda record: {"messages": chats.messages(record, typed=typed)})
    return {"path": path, "type": "chat_template"}


def own_pairs(chats):
    def make_record(record):
        *prompt, chosen = chats.messages(record | {"images": []})
        rejected = chats.messages(record, "rejected")[-1]
        images = {"images": record["images"]} if chats.has_images else {}
        return {"messages": prompt, "chosen": chosen, "rejected": rejected} | images

    return {"path": chats.write("own", make_record), "type": "chat_template.default"}


def built(path):
    return {"path": path, "type": "packprep"}


@pytest.mark.parametrize("images", [False, True])
def test_its_own_data_and_a_built_dataset_give_the_unpacked_run(tmp_path, images):
    chats = make_chats(tmp_path, images)
    unpacked = train(chats, "unpacked", own_chats(chats), plugins=[])
    train(chats, "own", own_chats(chats)).assert_equals(unpacked, "eval_loss")
    train(chats, "run", built(chats.build())).assert_equals(unpacked)


@pytest.mark.parametrize("images", [False, True])
def test_pairs_give_the_unpacked_run(tmp_path, images):
    chats, metrics = make_chats(tmp_path, images), ("eval_loss", "entropy", "logps/rejected")
    unpacked = train(chats, "unpacked", own_pairs(chats), plugins=[], rl="dpo")
    train(chats, "own", own_pairs(chats), rl="dpo").assert_equals(unpacked, *metrics)
    train(chats, "run", built(chats.build(pairs=True)), rl="dpo").assert_equals(unpacked, *metrics)


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True}
        # Axolotl's kernels for LoRA need a GPU.
        | {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")},
        {"use_dft": True, "train_on_inputs": True, "group_by_length": True},
    ],
)
def test_other_losses_and_samplers_give_the_unpacked_run(tmp_path, settings):
    chats = make_chats(tmp_path)
    unpacked = train(chats, "unpacked", own_chats(chats), plugins=[], **settings)
    train(chats, "own", own_chats(chats), **settings).assert_equals(unpacked)


def test_a_mixture_of_experts_gives_the_unpacked_run(tmp_path):
    chats = make_chats(tmp_path)
    chats.use_experts(output_router_logits=True, router_aux_loss_coef=0.1)
    unpacked = train(chats, "unpacked", own_chats(chats), plugins=[])
    train(chats, "own", own_chats(chats)).assert_equals(unpacked)


@pytest.mark.parametrize("images", [False, True])
def test_it_saves_the_template_and_the_eos_of_the_build(tmp_path, images):
    chats, template = make_chats(tmp_path, images), TEMPLATE.replace("<|im_end|>", "<eos>")
    (tmp_path / "template.jinja").write_text(template)
    dataset = built(chats.build(chat_template=tmp_path / "template.jinja", eos_token="<eos>"))
    checkpoint = train(chats, "run", dataset).checkpoint
    for saved in (checkpoint, checkpoint.parent):
        tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
        assert (tokenizer.chat_template, tokenizer.eos_token) == (template, "<eos>")
        stops = transformers.GenerationConfig.from_pretrained(saved).eos_token_id
        assert tiny.token_id("<eos>") in stops
    if images:
        assert transformers.AutoProcessor.from_pretrained(saved).chat_template == template


def test_a_sequence_len_below_a_built_sample_is_refused(tmp_path):
    chats = make_chats(tmp_path)
    with pytest.raises(UsageError, match="cannot honour sequence_len=64"):
        train(chats, "run", built(chats.build()), sequence_len=64)


def test_a_build_s_validation_folder_takes_the_place_of_val_set_size(tmp_path):
    chats = make_chats(tmp_path)
    path = chats.build(validation=2)
    with pytest.raises(UsageError, match=r"val_set_size=0\.1\. Build with --validation"):
        train(chats, "split", built(path), val_set_size=0.1, test_datasets=None)
    settings = {"test_datasets": [built(f"{path}/validation")], "eval_steps": 1, "save_steps": 1}
    train(chats, "run", built(path), max_steps=1, **settings).assert_evaluated_on(
        f"{path}/validation"
    )


# Stored rows, through the command


def command(job, **changes):
    settings = SETTINGS | {
        "batch_unit": "rows",
        "datasets": [{"path": job.data, "type": "packprep"}],
        "test_datasets": [{"path": job.data, "type": "packprep"}],
        "base_model": job.model,
        "output_dir": job.output,
        "micro_batch_size": ROWS_PER_BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "num_epochs": STEPS,
        "learning_rate": RATE,
        "eval_steps": STEPS,
        "save_steps": STEPS,
    }
    (job.folder / "config.yaml").write_text(json.dumps(settings | changes))
    return "axolotl", "train", "config.yaml", "--launcher", "python"


@pytest.mark.parametrize("features", [False, True])
def test_it_takes_the_unpacked_steps(tmp_path, features):
    job = make_job(tmp_path, features)
    assert "eval_loss" in job.run(*command(job))
    job.check_checkpoint()


def test_it_resumes_on_the_same_dataset_only(tmp_path):
    job = make_job(tmp_path)
    steps = {"micro_batch_size": 1, "gradient_accumulation_steps": 1, "num_epochs": 2}
    steps |= {"save_steps": 1, "save_total_limit": 99}
    job.check_resuming(lambda **resuming: command(job, **steps, **resuming))


def test_its_packing_is_refused(tmp_path):
    job = make_job(tmp_path)
    assert "sample_packing=True. The plugin" in job.refusal(*command(job, sample_packing=True))
