"""Train a student on a teacher's probabilities for the next token, and on the text itself."""

import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM

TEMPERATURE = 2.0
TEACHER_WEIGHT = 0.5


def model(student, teacher, **student_config):
    """Return both models, which must share a tokenizer. vbtrain leaves the frozen teacher in evaluation mode."""
    return torch.nn.ModuleDict(
        {
            "student": AutoModelForCausalLM.from_pretrained(student, **student_config),
            "teacher": AutoModelForCausalLM.from_pretrained(teacher),
        }
    )


def loss(model, batch):
    inputs = {key: batch[key] for key in ("input_ids", "position_ids") if key in batch}
    learnt = batch["targets"] != -100
    logits = model["student"](**inputs, use_cache=False).logits[learnt]
    with torch.no_grad():
        teacher_logits = model["teacher"](**inputs, use_cache=False).logits[learnt]

    text_loss = cross_entropy(logits, batch["targets"][learnt], reduction="sum")
    divergence = kl_div(soften(logits), soften(teacher_logits), reduction="sum", log_target=True)
    total = (1 - TEACHER_WEIGHT) * text_loss + TEACHER_WEIGHT * TEMPERATURE**2 * divergence
    return total, learnt.sum(), {"text_loss": text_loss, "divergence": divergence}


def soften(logits):
    return (logits / TEMPERATURE).log_softmax(-1)
