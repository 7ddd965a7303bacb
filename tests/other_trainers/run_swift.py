import pytest
import transformers

from packprep.errors import UsageError
from tests.images import tiny
from tests.other_trainers import chats as sizes
from tests.other_trainers.chats import TEMPLATE, make_chats, run_forked
from tests.other_trainers.job import TRAINING_ARGUMENTS, make_job

PLUGIN = "import packprep.trainers.ms_swift\n"
IMPORTS = [
    "swift.pipelines.train",
    "swift.trainers.seq2seq_trainer",
    "swift.rlhf_trainers.dpo_trainer",
]


def run_swift(settings):
    from swift.pipelines import rlhf_main, sft_main
    from swift.template.templates.qwen import Qwen2VLTemplate

    # ms-swift knows this token by its id in the real vocabulary.
    Qwen2VLTemplate.image_token_id = tiny.token_id("<|image_pad|>")
    (rlhf_main if "rlhf_type" in settings else sft_main)(flags(settings))


def flags(settings):
    given = {name: value for name, value in settings.items() if value is not None}
    return [str(word) for name, value in given.items() for word in (f"--{name}", value)]


def train(chats, name, dataset, plugin=True, ranks=1, **changes):
    (chats.folder / "plugin.py").write_text(PLUGIN if plugin else "")
    settings = TRAINING_ARGUMENTS | {
        "external_plugins": chats.folder / "plugin.py",
        "dataset": dataset,
        "val_dataset": dataset,
        "dataset_shuffle": False,
        "model": chats.model,
        "model_type": "qwen2_5_vl" if chats.has_images else "qwen2",
        "template": "qwen2_5_vl" if chats.has_images else "qwen2_5",
        "check_model": False,
        "output_dir": chats.folder / name,
        "tuner_type": "full",
        "freeze_vit": False,
        "freeze_aligner": False,
        "per_device_train_batch_size": sizes.BATCH_SIZE,
        "gradient_accumulation_steps": sizes.ACCUMULATION,
        "num_train_epochs": sizes.EPOCHS,
        "learning_rate": sizes.RATE,
        "max_grad_norm": 1e9,
        "max_length": 512,
        "dataloader_num_workers": 0,
        "torch_dtype": "float32",
        "bf16": False,
        "fp16": False,
    }
    return run_forked(IMPORTS, chats.folder / name, run_swift, settings | changes, ranks=ranks)


def write_own(chats, pairs=False):
    def make_record(record):
        rejected = {"rejected_response": record["rejected"]} if pairs else {}
        return {"messages": chats.messages(record), "images": record["images"]} | rejected

    return chats.write("own", make_record)


@pytest.mark.parametrize("images", [False, True])
def test_its_own_data_and_a_built_dataset_give_the_unpacked_run(tmp_path, images):
    chats = make_chats(tmp_path, images)
    unpacked = train(chats, "unpacked", write_own(chats), plugin=False)
    train(chats, "own", write_own(chats)).assert_equals(unpacked, "token_acc", "eval_loss")
    train(chats, "run", chats.build()).assert_equals(unpacked, "token_acc")


@pytest.mark.parametrize("images", [False, True])
def test_pairs_give_the_unpacked_run(tmp_path, images):
    chats, metrics = make_chats(tmp_path, images), ("eval_loss", "logits/chosen", "logps/rejected")
    dpo = {"rlhf_type": "dpo", "rpo_alpha": 0.5}
    unpacked = train(chats, "unpacked", write_own(chats, True), plugin=False, **dpo)
    train(chats, "own", write_own(chats, True), **dpo).assert_equals(unpacked, *metrics)
    train(chats, "run", chats.build(pairs=True), **dpo).assert_equals(unpacked, *metrics)


@pytest.mark.parametrize(
    "settings",
    [
        {"tuner_type": "lora", "lora_dropout": 0, "loss_scale": "react"},
        {"enable_dft_loss": True, "loss_scale": "react", "streaming": True, "max_steps": 4},
    ],
)
def test_other_losses_and_loaders_give_the_unpacked_run(tmp_path, settings):
    chats = make_chats(tmp_path)
    unpacked = train(chats, "unpacked", write_own(chats), plugin=False, **settings)
    packed = train(chats, "own", write_own(chats), **settings)
    packed.assert_equals(unpacked, "token_acc")
    assert unpacked.made_logits and packed.made_logits == ("enable_dft_loss" in settings)


def test_a_mixture_of_experts_gives_the_unpacked_run(tmp_path):
    chats, settings = make_chats(tmp_path), {"model_type": "qwen3_moe", "router_aux_loss_coef": 0.1}
    chats.use_experts()
    unpacked = train(chats, "unpacked", write_own(chats), plugin=False, **settings)
    train(chats, "own", write_own(chats), **settings).assert_equals(unpacked, "aux_loss")


@pytest.mark.parametrize("images", [False, True])
def test_two_ranks_give_the_unpacked_run(tmp_path, images):
    chats = make_chats(tmp_path, images)
    settings = {"ranks": 2, "ddp_backend": "gloo", "gradient_accumulation_steps": 2}
    unpacked = train(chats, "unpacked", write_own(chats), plugin=False, **settings)
    train(chats, "own", write_own(chats), **settings).assert_equals(unpacked, "eval_loss")


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_it_saves_the_template_and_the_eos_of_the_build(tmp_path, tuner):
    chats, template = make_chats(tmp_path), TEMPLATE.replace("<|im_end|>", "<eos>")
    (tmp_path / "template.jinja").write_text(template)
    built = chats.build(chat_template=tmp_path / "template.jinja", eos_token="<eos>")
    saved = train(chats, "run", built, tuner_type=tuner, max_steps=1).checkpoint
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (template, "<eos>")
    if tuner == "full":
        stops = transformers.GenerationConfig.from_pretrained(saved).eos_token_id
        assert tiny.token_id("<eos>") in stops


def test_a_max_length_below_a_built_sample_is_refused(tmp_path):
    chats = make_chats(tmp_path)
    with pytest.raises(UsageError, match="cannot honour max_length=64"):
        train(chats, "run", chats.build(), max_length=64)


def test_a_build_s_validation_folder_takes_the_place_of_split_dataset_ratio(tmp_path):
    chats = make_chats(tmp_path)
    path = chats.build(validation=2)
    with pytest.raises(UsageError, match=r"split_dataset_ratio=0\.1\. Build with --validation"):
        train(chats, "split", path, split_dataset_ratio=0.1, val_dataset=None)
    settings = {"val_dataset": f"{path}/validation", "eval_steps": 1, "save_steps": 1}
    train(chats, "run", path, max_steps=1, **settings).assert_evaluated_on(f"{path}/validation")


# Stored rows, through the command


def command(job, mode="sft", **changes):
    (job.folder / "plugin.py").write_text(PLUGIN)
    settings = {
        "external_plugins": "plugin.py",
        "dataset": job.data,
        "val_dataset": job.data,
        "model": job.model,
        "model_type": "llama",
        "template": "default",
        "model_kwargs": '{"batch_unit": "rows"}',
        "check_model": False,
        "output_dir": job.output,
        "tuner_type": "full",
        **TRAINING_ARGUMENTS,
        "weight_decay": 0,
        "torch_dtype": "float32",
        "bf16": False,
        "fp16": False,
    }
    return "swift", mode, *flags(settings | changes)


@pytest.mark.parametrize(("mode", "features"), [("sft", False), ("sft", True), ("pt", False)])
def test_it_takes_the_unpacked_steps(tmp_path, mode, features):
    job = make_job(tmp_path, features)
    assert "eval_loss" in job.run(*command(job, mode))
    job.check_checkpoint()


def test_it_resumes_on_the_same_dataset_only(tmp_path):
    job = make_job(tmp_path)
    steps = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    steps |= {"num_train_epochs": 2, "save_steps": 1}
    job.check_resuming(lambda **resuming: command(job, **steps, **resuming))


def test_another_mask_is_refused(tmp_path):
    job = make_job(tmp_path)
    assert "loss_scale='last_round'. That was settled" in job.refusal(
        *command(job, loss_scale="last_round")
    )
