"""Chats and pairs, with or without images, for a trainer's run with its plugin and without.

A trainer takes many seconds to import, so a server imports it once and forks for each run.
"""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import packprep
from tests.building import read_segments, write_jsonl
from tests.images import tiny
from tests.images.models import vision_model
from tests.parallel.processes import LOOPBACK, on_ranks
from tests.support import segment
from tests.training import tiny_model, unpacked_loss

# This is what ms-swift's Qwen templates write.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SYSTEM = {"role": "system", "content": "Answer in few words."}
RECORDS, BATCH_SIZE, ACCUMULATION, EPOCHS, RATE = 16, 2, 4, 2, 0.05


@dataclass
class Chats:
    """Each record has a `question`, its `images`, and a `chosen` and a `rejected` answer."""

    folder: Path
    records: list

    model = property(lambda self: str(self.folder / "model"))
    has_images = property(lambda self: any(record["images"] for record in self.records))

    def messages(self, record, answer="chosen", typed=False):
        question = "<image>" * len(record["images"]) + record["question"]
        turns = [SYSTEM, {"role": "user", "content": question}]
        turns.append({"role": "assistant", "content": record[answer]})
        if typed:
            turns = [t | {"content": [{"type": "text", "text": t["content"]}]} for t in turns]
            images = [{"type": "image", "path": path} for path in record["images"]]
            turns[1]["content"] = [*images, {"type": "text", "text": record["question"]}]
        return turns

    def write(self, name, make_record):
        return str(write_jsonl(self.folder / f"{name}.jsonl", list(map(make_record, self.records))))

    def use_experts(self, **config):
        """Replaces the model with a mixture of experts."""
        config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        tiny_model("qwen3_moe", vocab_size=tiny.VOCAB_SIZE, **config).save_pretrained(self.model)

    def build(self, pairs=False, **options):
        def make_record(record):
            chosen, rejected = (
                self.messages(record, side, True) for side in ("chosen", "rejected")
            )
            return {"chosen": chosen, "rejected": rejected} if pairs else {"messages": chosen}

        source, built = self.write("source", make_record), str(self.folder / "built")
        options = {"seq_len": 512, "engine": "hf", "workers": 1, "overwrite": True} | options
        packprep.build(source, built, tokenizer=self.model, **options)
        return built


def make_chats(folder, images=False, template=TEMPLATE):
    rng, records = np.random.default_rng(0), []

    def words(most):
        return " ".join(rng.choice(["red", "sky", "cat", "is", "Action:"], rng.integers(1, most)))

    for number in range(RECORDS):
        paths = [str(folder / f"{number}-{n}.png") for n in range(number % 3 if images else 0)]
        for path in paths:
            width, height = rng.integers(2, 5, 2) * 28
            Path(path).write_bytes(tiny.picture(width, height, number))
        texts = {"question": words(12), "chosen": words(8), "rejected": "no " + words(8)}
        records.append(texts | {"images": paths})
    _save_model(folder / "model", images, template)
    return Chats(folder, records)


def _save_model(folder, images, template):
    """A tiny Qwen2.5-VL, with the patches of 14 that ms-swift expects, or else a tiny Qwen2."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny._MODELS["qwen2_5_vl"], "template", template)
        tiny.save_folder("qwen2_5_vl", folder)
    if not images:
        (folder / "processor_config.json").unlink()
        (folder / "preprocessor_config.json").unlink()
        return tiny_model("qwen2", vocab_size=tiny.VOCAB_SIZE).save_pretrained(folder)
    config = vision_model("qwen2_5_vl").config
    config.vision_config.update({"patch_size": 14, "window_size": 56})
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    size = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14, "size": size}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


@dataclass
class Run:
    checkpoint: Path
    # The number of tokens in each call of the model's embedding, while it trained.
    passes: list
    # Whether a call made all its logits, while it trained.
    made_logits: bool

    def logged(self, name):
        history = json.loads((self.checkpoint / "trainer_state.json").read_text())["log_history"]
        return [float(log[name]) for log in history if name in log]

    def weights(self):
        (file,) = self.checkpoint.glob("*model.safetensors")
        return torch.cat([value.flatten() for _, value in sorted(load_file(file).items())])

    def assert_evaluated_on(self, dataset):
        """The last evaluation's loss is the checkpoint's, on each of those documents alone."""
        model = transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint)
        pieces = [segment(ids, mask) for [(_, ids, mask)] in read_segments(dataset).values()]
        expected = unpacked_loss(model, pieces).item()
        assert self.logged("eval_loss")[-1] == pytest.approx(expected, 2e-4)

    def assert_equals(self, unpacked, *metrics):
        """The steps are the same, with fewer tokens, and no pass is larger."""
        assert len(self.logged("loss")) == EPOCHS * RECORDS // BATCH_SIZE // ACCUMULATION
        for name in ("loss", "grad_norm", *metrics):
            assert unpacked.logged(name), name
            # Axolotl rounds what it logs.
            assert self.logged(name) == pytest.approx(unpacked.logged(name), 2e-4, 2e-5), name
        error = (self.weights() - unpacked.weights()).abs().max()
        print(f"{self.logged('loss')}, {unpacked.logged('loss')}; weights within {error:.1e}")
        print(f"tokens {sum(unpacked.passes)} -> {sum(self.passes)}", end=", ")
        print(f"passes {len(unpacked.passes)} -> {len(self.passes)}")
        assert error < 1e-5
        assert sum(self.passes) < sum(unpacked.passes) and max(self.passes) <= max(unpacked.passes)


def run_forked(imports, output, train, *args, ranks=1):
    """Calls `train` in a new process, since a plugin changes its trainer's classes for good."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *imports])
    with ProcessPoolExecutor(1, context) as pool:
        seen = pool.submit(_run_on_ranks, ranks, train, *args).result()
    checkpoints = output.rglob("checkpoint-*")
    return Run(max(checkpoints, key=lambda folder: int(folder.name.split("-")[1])), *seen)


def _run_on_ranks(ranks, train, *args):
    if ranks == 1:
        return _count_passes(train, *args)
    os.environ.update(LOOPBACK, WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_USE_CPU="true")
    return on_ranks(ranks, _run_rank, train, *args)[0]


def _run_rank(train, *args):
    from accelerate.state import AcceleratorState

    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank)
    AcceleratorState._reset_state(reset_partial_state=True)
    return _count_passes(train, *args)


def _count_passes(train, *args):
    passes, embed = [], torch.nn.Embedding.forward
    widths, project = set(), torch.nn.Linear.forward

    def counting_embed(module, ids):
        if module.training:
            passes.append(ids.numel())
        return embed(module, ids)

    def noting_project(module, hidden):
        if module.training:
            widths.add(module.out_features)
        return project(module, hidden)

    torch.nn.Embedding.forward, torch.nn.Linear.forward = counting_embed, noting_project
    multiprocessing.set_start_method("fork", force=True)  # A trainer's workers expect this.
    train(*args)
    return passes, tiny.VOCAB_SIZE in widths
