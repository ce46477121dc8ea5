"""A small sentence-transformers model with seeded weights, and pairs of token sequences for it."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import vbtrain


class Encoder(nn.Module):
    """A BERT, as the first module of a SentenceTransformer."""

    def __init__(self, width, layers, dropout):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        self.bert = BertModel(BertConfig(vocab_size=200, num_attention_heads=4, **sizes, **rates), False)

    def forward(self, features, **_):
        return features | {"sentence_embedding": self.bert(features["input_ids"]).last_hidden_state.mean(1)}


def sentence_transformer(width=16, layers=1, dropout=0.0):
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    return SentenceTransformer(modules=[Encoder(width, layers, dropout)], device="cpu").train()


def pairs(count, length):
    generator = torch.Generator().manual_seed(0)
    queries, other = torch.randint(200, (2, count, length), generator=generator)
    return TensorDataset(queries, queries.where(torch.rand(count, length, generator=generator) < 0.5, other))


def in_batch_negatives(model, batch):
    """sentence-transformers' MultipleNegativesRankingLoss, written as a user of vbtrain would."""
    return vbtrain.whole_batch(_rank, *(model({"input_ids": tokens})["sentence_embedding"] for tokens in batch))


def _rank(queries, passages):
    scores = 20 * nn.functional.normalize(queries) @ nn.functional.normalize(passages).T
    return nn.functional.cross_entropy(scores, torch.arange(len(scores)), reduction="sum"), len(scores)
