"""Tiny models and optimizers from other people's packages. None has dropout, whose draws follow the micro-batch."""

import warnings

import loralib
import peft
import pytorch_optimizer
import schedulefree
import timm
import torch
import transformers
from lion_pytorch import Lion
from prodigyopt import Prodigy
from timm.optim import Lookahead
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

CLASSES, SIZE = 11, 24
DECODER = {"vocab_size": CLASSES, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}


def images():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(SIZE, 3, 8, 8, generator=generator), torch.arange(SIZE) % CLASSES)


def texts():
    """The labels have unequal lengths."""
    tokens = torch.randint(CLASSES, (SIZE, 6), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens, tokens.masked_fill(torch.arange(6) > 1 + torch.arange(SIZE)[:, None] % 5, -100))


def classify(model, batch):
    return cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def predict_next(model, batch):
    """With transformers' own loss, which is a mean."""
    count = (batch[1][:, 1:] != -100).sum()
    return model(batch[0], labels=batch[1]).loss * count, count


def translate(model, batch):
    count = (batch[1] != -100).sum()
    return model(batch[0], labels=batch[1]).loss * count, count


def tag(model, batch):
    return cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction="sum"), (batch[1] != -100).sum()


def vit():
    return timm.models.VisionTransformer(8, 4, num_classes=CLASSES, embed_dim=16, depth=1, num_heads=2)


def convnext():
    return timm.models.ConvNeXt(num_classes=CLASSES, depths=(1,) * 4, dims=(8,) * 4, patch_size=1, ls_init_value=0.5)


def resnet():
    return timm.models.ResNet(timm.models.resnet.BasicBlock, (1,) * 4, CLASSES, channels=(8,) * 4, output_stride=8)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))


def recomputed_llama():
    model = llama()
    for layer in model.model.layers:
        layer.mlp = checkpoint_wrapper(layer.mlp)
    return model


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**DECODER, num_local_experts=4))


def t5():
    sizes = {"vocab_size": CLASSES, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    )


def peft_llama():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], use_dora=True))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, 8, max_norm=2.0)
        self.lstm, self.head = nn.LSTM(8, 8, 2, batch_first=True), nn.Linear(8, CLASSES)

    def forward(self, tokens):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(self.embedding(tokens))[0])


def mlp(linear=nn.Linear):
    return nn.Sequential(nn.Flatten(), linear(192, 8), nn.Tanh(), linear(8, CLASSES))


def loralib_mlp():
    model = mlp(lambda *sizes: loralib.Linear(*sizes, r=2))
    loralib.mark_only_lora_as_trainable(model)
    return model


def quantised():
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 3, 1), nn.ReLU(), *mlp(), quantization.DeQuantStub())
    with warnings.catch_warnings(action="ignore"):
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)


# For each: its data and its loss.
MODELS = {
    **dict.fromkeys((vit, convnext, resnet, loralib_mlp, quantised), (images, classify)),
    **dict.fromkeys((llama, recomputed_llama, mixtral, peft_llama), (texts, predict_next)),
    t5: (texts, translate),
    Recurrent: (texts, tag),
}
# These compute statistics of what is in a forward pass, so they equal a plain loop that accumulates gradients.
WITH_STATISTICS = (resnet, quantised)


def _by_shape(model):
    return [[each for each in model.parameters() if (each.dim() == 2) == matrices] for matrices in (True, False)]


OPTIMIZERS = {
    "muon with adamw": lambda model: [optim.Muon(_by_shape(model)[0], 0.01), optim.AdamW(_by_shape(model)[1], 0.01)],
    "torch adafactor": lambda model: optim.Adafactor(model.parameters()),
    "transformers adafactor": lambda model: transformers.Adafactor(model.parameters(), 0.01, relative_step=False),
    "timm lookahead": lambda model: Lookahead(optim.AdamW(model.parameters(), 0.01), k=2),
    "timm lamb": lambda model: timm.optim.Lamb(model.parameters(), 0.01),
    "timm muon": lambda model: timm.optim.Muon(model.parameters(), 0.01),
    "prodigy": lambda model: Prodigy(model.parameters(), d0=1e-3),
    "schedule-free": lambda model: schedulefree.AdamWScheduleFree(model.parameters(), 0.01),
    "schedule-free wrapper": lambda model: schedulefree.ScheduleFreeWrapper(optim.SGD(model.parameters(), 0.1)),
    "lion": lambda model: Lion(model.parameters(), 0.001),
    "shampoo": lambda model: pytorch_optimizer.Shampoo(model.parameters(), 0.01, momentum=0.9, matrix_eps=1e-2),
    "orthograd": lambda model: pytorch_optimizer.OrthoGrad(optim.Adam(model.parameters(), 0.01)),
}
