"""Reinforcement learning with GRPO, on rollouts that are packed with their prompts shared.

python examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct --output tuned

The task is a toy: the model is rewarded for answering sums with digits alone, and more if right.
"""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packprep


def sample_group(model, prompt, size, max_new_tokens, eos):
    """Samples answers to one prompt. Each has its log-probabilities, and 0 for the prompt's."""
    prompts = torch.tensor([prompt] * size, device=model.device)
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=max_new_tokens,
        do_sample=True,
        # The answers must come from the policy itself, whatever the model's own settings say.
        top_k=0,
        top_p=1.0,
        temperature=1.0,
        repetition_penalty=1.0,
        eos_token_id=eos,
        pad_token_id=eos,
        return_dict_in_generate=True,
        output_logits=True,
    )
    answers = output.sequences[:, len(prompt) :]
    logprobs = model.compute_transition_scores(answers, output.logits, normalize_logits=True)
    rollouts = []
    for answer, old_logprobs in zip(answers.tolist(), logprobs.tolist(), strict=True):
        length = answer.index(eos) + 1 if eos in answer else len(answer)
        rollout = {
            "input_ids": prompt + answer[:length],
            "labels": [-100] * len(prompt) + answer[:length],
            "old_logprobs": [0.0] * len(prompt) + old_logprobs[:length],
        }
        rollouts.append(rollout)
    return rollouts


def clipped_loss(model, batch, clip=0.2):
    """The batch's share of the step's loss, which is a mean over all the step's answer tokens."""
    ratios = torch.exp(packprep.token_logprobs(model, batch) - batch.columns["old_logprobs"])
    advantages = batch.columns["advantage"].repeat_interleave(batch.cu_seqlens.diff())
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    return -gains[batch.labels != -100].sum() * batch.loss_scale


def reward(text, answer):
    """The share of digits in the text, and one more if the answer is in it."""
    return sum(map(str.isdigit, text)) / max(len(text), 1) + (str(answer) in text)


def collect_rollouts(model, tokenizer, args):
    """Samples a group for each of some new sums, and scores each rollout against its group."""
    rollouts = []
    for _ in range(args.prompts):
        first, second = random.randrange(50), random.randrange(50)
        chat = [{"role": "user", "content": f"What is {first} + {second}?"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        group = sample_group(model, prompt, args.group, args.new_tokens, tokenizer.eos_token_id)
        answers = [rollout["input_ids"][len(prompt) :] for rollout in group]
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
        rewards = torch.tensor([reward(text, first + second) for text in texts])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for rollout, score, advantage in zip(group, rewards, advantages, strict=True):
            rollouts.append(rollout | {"reward": score, "advantage": advantage})
    return rollouts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--output", help="the folder for the trained model and its tokenizer")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--prompts", type=int, default=4, help="prompts in a step")
    parser.add_argument("--group", type=int, default=8, help="rollouts of each prompt")
    parser.add_argument("--new-tokens", type=int, default=12, help="the longest answer")
    parser.add_argument("--updates", type=int, default=2, help="updates on a step's rollouts")
    parser.add_argument("--max-tokens", type=int, default=512, help="tokens in a batch")
    parser.add_argument("--rate", type=float, default=1e-5, help="the learning rate")
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    autocast = torch.autocast(device, torch.bfloat16, enabled=device == "cuda")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    packprep.prepare(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate)

    for step in range(args.steps):
        with autocast:
            rollouts = collect_rollouts(model, tokenizer, args)
        batches = packprep.pack_samples(rollouts, args.max_tokens, share_prefixes=True)
        for _ in range(args.updates):
            for batch in batches:
                with autocast:
                    loss = clipped_loss(model, batch.to(device))
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        mean_reward = sum(rollout["reward"] for rollout in rollouts) / len(rollouts)
        sampled = sum(len(rollout["input_ids"]) for rollout in rollouts)
        packed = sum(len(batch.input_ids) for batch in batches)
        print(f"step {step}: reward {mean_reward:.3f}, {sampled} tokens computed as {packed}")
    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
