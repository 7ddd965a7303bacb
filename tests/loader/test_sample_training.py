"""Training on packed steps of samples is the run that padded batches give, and so is RL."""

import runpy

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import packprep
from tests.building import CHATML, TINY, tiny
from tests.loader.runs import on_ranks, take_step, write_named
from tests.parallel import processes
from tests.support import ROOT, segment, thorough
from tests.training import gradients, labels_of, prepared_model, run_script, tiny_model

EPOCHS, SAMPLES_PER_STEP = 3, 7


def random_chats(count):
    """Each has one of two system prompts, then a question and a trained answer."""
    rng, chats = np.random.default_rng(0), []
    for doc in range(count):
        prompt = [3 + doc % 2] * 6 + rng.integers(5, 64, rng.integers(1, 6)).tolist()
        answer = rng.integers(5, 64, rng.integers(1, 10)).tolist()
        chats.append(segment(prompt + answer, [False] * len(prompt) + [True] * len(answer), doc))
    return chats


def padded_loss(model, chats, average):
    ids = pad_sequence([torch.tensor(chat["ids"]) for chat in chats], True)
    labels = pad_sequence([torch.tensor(labels_of(chat)) for chat in chats], True, -100)[:, 1:]
    logits = model(input_ids=ids, attention_mask=ids > 0).logits[:, :-1]
    losses = functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    targets = (labels != -100).sum(1)
    return losses.sum() / targets.sum() if average == "token" else (losses.sum(1) / targets).mean()


@pytest.mark.parametrize(
    ("ranks", "share", "average"),
    [(1, False, "token"), (1, True, "sample"), (3, False, "sample"), (3, True, "token")],
)
def test_the_losses_and_weights_are_those_of_padded_batches(ranks, share, average, tmp_path):
    chats = random_chats(16)  # The last step of an epoch has fewer samples than there are ranks.
    path = write_named(tmp_path, [chats[n : n + 2] for n in range(0, 16, 2)], 48)
    dataset = packprep.PackedArrowDataset(path, shared_prefixes=share)
    options = {"samples_per_step": SAMPLES_PER_STEP, "max_tokens": 28, "average": average}
    loaders = on_ranks(dataset, ranks, **options)
    packed, padded = prepared_model(), tiny_model()
    optimizer = torch.optim.SGD([*packed.parameters(), *padded.parameters()], 0.05, momentum=0.9)

    for step in range(EPOCHS * loaders[0].steps_per_epoch):
        samples = [chats[entry["doc_id"]] for entry in loaders[0].documents_at(step)]
        expected = padded_loss(padded, samples, average)
        loss = 0
        for batch in take_step(loaders):
            mean = packed(**batch.for_transformers(packed.config)).loss
            # Dividing by the ranks is what averaging their gradients does.
            loss = loss + mean * batch.num_targets * batch.loss_scale / ranks
        assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
        (loss + expected).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert loaders[0].epoch == EPOCHS
    torch.testing.assert_close(packed.state_dict(), padded.state_dict(), atol=1e-5, rtol=0)
    assert (packed.lm_head.weight - tiny_model().lm_head.weight).abs().max() > 0.05


def train_on_this_rank(path):
    model = prepared_model()
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    dataset = packprep.PackedArrowDataset(path, shared_prefixes=True)
    loader = packprep.PackedLoader(dataset, samples_per_step=SAMPLES_PER_STEP, max_tokens=22)
    for _ in range(EPOCHS):
        for batch in loader:
            (packprep.loss(wrapped, batch) * batch.num_targets * batch.loss_scale).backward()
            if loader.step_ended:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def train_on_three_ranks(path):
    prepared_model()  # The ranks then inherit its imports.
    return processes.on_ranks(3, train_on_this_rank, path)


@thorough
def test_three_gloo_ranks_end_with_the_weights_of_padded_batches(tmp_path):
    chats = random_chats(16)
    path = write_named(tmp_path, [chats[n : n + 2] for n in range(0, 16, 2)], 48)
    dataset, padded = packprep.PackedArrowDataset(path), tiny_model()
    loader = packprep.PackedLoader(dataset, samples_per_step=SAMPLES_PER_STEP)
    optimizer = torch.optim.SGD(padded.parameters(), 0.05, momentum=0.9)
    for step in range(EPOCHS * loader.steps_per_epoch):
        samples = [chats[entry["doc_id"]] for entry in loader.documents_at(step)]
        padded_loss(padded, samples, "token").backward()
        optimizer.step()
        optimizer.zero_grad()
    for weights in processes.in_new_process(train_on_three_ranks, path, OMP_NUM_THREADS="1"):
        torch.testing.assert_close(weights, padded.state_dict(), atol=1e-5, rtol=0)


def test_the_rl_example_has_the_gradient_of_each_rollout_alone():
    example = runpy.run_path(str(ROOT / "examples/grpo.py"))
    model, plain = prepared_model().eval(), tiny_model()
    prompts = [[3, 4, 5, 6, 7, 8], [3, 4, 5, 9, 10]]
    groups = [example["sample_group"](model, prompt, 4, 6, eos=2) for prompt in prompts]
    rollouts = [r | {"advantage": torch.randn(())} for group in groups for r in group]
    batches = packprep.pack_samples(rollouts, 30, share_prefixes=True)
    assert 1 < len(batches) < sum(len(rollout["input_ids"]) for rollout in rollouts) / 30 + 1
    for batch in batches:
        assert batch.prefix_lengths.any()
        logprobs = packprep.token_logprobs(model, batch)
        torch.testing.assert_close(logprobs, batch.columns["old_logprobs"], atol=1e-4, rtol=0)

    with torch.no_grad():  # The policy moves on, so that some ratios are clipped.
        model.lm_head.weight.mul_(1.3)
        plain.lm_head.weight.mul_(1.3)
    gains, ratios = [], []
    for rollout in rollouts:
        ids, labels = torch.tensor(rollout["input_ids"]), torch.tensor(rollout["labels"][1:])
        logits = plain(input_ids=ids[None]).logits[0, :-1]
        logprobs = -functional.cross_entropy(logits, labels, reduction="none")
        ratio = (logprobs - torch.tensor(rollout["old_logprobs"][1:])).exp()[labels != -100]
        advantage = rollout["advantage"]
        gains.append(torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
        ratios += ratio.tolist()
    assert 0 < sum(abs(ratio - 1) > 0.2 for ratio in ratios) < len(ratios)
    loss = sum(example["clipped_loss"](model, batch) for batch in batches)
    expected = gradients(plain, -torch.cat(gains).mean())
    torch.testing.assert_close(gradients(model, loss), expected, atol=1e-5, rtol=0)


def test_the_rl_example_runs(tmp_path, capsys):
    import transformers

    tiny_model(vocab_size=tiny().get_vocab_size()).save_pretrained(tmp_path)
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(TINY), eos_token="<|im_end|>", chat_template=CHATML
    ).save_pretrained(tmp_path)
    sizes = ("--steps", 1, "--prompts", 2, "--new-tokens", 4)
    run_script("examples/grpo.py", tmp_path, "--output", tmp_path / "tuned", *sizes)
    *_, sampled, _, _, _, packed = capsys.readouterr().out.split()
    assert int(packed) < int(sampled) / 2
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert not torch.equal(load(tmp_path / "tuned").lm_head.weight, load(tmp_path).lm_head.weight)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").chat_template == CHATML
