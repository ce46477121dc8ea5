"""Teach distilgpt2 to end its sentence within six tokens, by GRPO (Shao et al. 2024). Needs the extra `examples`.

    python examples/grpo/train.py runs/grpo

Each step samples a group of answers to each prompt from the current model. A group with equal rewards teaches
nothing and is dropped, so the batch size varies from step to step. Run the command again to resume.
"""

import sys

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import vbtrain

NAME = "distilbert/distilgpt2"
PROMPTS = ["The weather today is", "My favourite food is", "After the long meeting we", "She opened the box and"]
GROUP_SIZE = 8
ANSWER_TOKENS = 6


def reward(answer):
    return float("." in answer)


@torch.no_grad()
def sample_group(model, tokenizer, prompt):
    """Return a sample for each answer to `prompt`: its tokens, its labels, its advantage and its reward."""
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    lengths = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
    sequences = model.generate(
        **inputs,
        **lengths,
        do_sample=True,
        top_k=0,
        num_return_sequences=GROUP_SIZE,
        pad_token_id=tokenizer.eos_token_id,
    ).cpu()
    rewards = torch.tensor([reward(answer) for answer in tokenizer.batch_decode(sequences[:, -ANSWER_TOKENS:])])
    if rewards.std() == 0:
        return []
    labels = sequences.clone()
    labels[:, :-ANSWER_TOKENS] = -100
    advantages = (rewards - rewards.mean()) / rewards.std()
    return list(zip(sequences, labels, advantages, rewards, strict=True))


def collate(samples):
    tokens, labels, advantages, rewards = zip(*samples, strict=True)
    padded = pad_sequence(tokens, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=-100)
    return *padded, torch.stack(advantages), torch.stack(rewards)


def loss(model, batch):
    """Return the policy gradient's loss. Each answer is trained on once, so GRPO's ratio is 1 and is never clipped."""
    tokens, labels, advantages, rewards = batch
    logits = model(tokens).logits[:, :-1]
    token_losses = cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
    total = (advantages * token_losses.view(len(tokens), -1).sum(1)).sum()
    return total, (labels != -100).sum(), {"reward": (rewards.sum(), len(rewards))}


def train(output, steps=8):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME)  # in evaluation mode, so without dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0)

    def rollouts(number):
        return [sample for prompt in PROMPTS for sample in sample_group(model, tokenizer, prompt)]

    whole_batch = len(PROMPTS) * GROUP_SIZE
    settings = {"stop": f"{steps} steps", "schedule": "cosine", "reference_batch": whole_batch, "clip_norm": 1.0}
    with vbtrain.Engine(model, optimizer, vbtrain.Given(), **settings) as engine:
        trainer = vbtrain.Trainer(engine, loss, rollouts, output=output, collate=collate, callbacks=[PrintReward()])
        return trainer.fit()


class PrintReward(vbtrain.Callback):
    def on_step_end(self, trainer, report):
        if trainer.engine.rank == 0:
            print(f"step {report.step}: kept {report.batch_size} answers, with a mean reward of {report.reward:.2f}")


if __name__ == "__main__":
    train(sys.argv[1] if len(sys.argv) > 1 else "runs/grpo")
