"""A pretrained timm ResNet on digits, of which the later classes are rare."""

import timm
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, interpolate, one_hot
from torchmetrics.classification import MulticlassF1Score

CLASS_WEIGHTS = torch.tensor([1.0] * 5 + [4.0] * 5)


def model(name="resnet18.a1_in1k"):
    return timm.create_model(name, pretrained=True, in_chans=1, num_classes=10)


def data(split, size=32):
    digits, rows = load_digits(), torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    images = interpolate(torch.tensor(digits.images[:, None] / 8 - 1).float(), size, mode="bilinear")
    labels = torch.tensor(digits.target)
    rows = {"train": rows[:1200], "val": rows[1200:1500], "test": rows[1500:]}[split]
    if split == "train":
        rows = rows[(labels[rows] < 5) | (rows % 4 == 0)]
    return torch.utils.data.TensorDataset(images[rows], labels[rows])


def loss(model, batch):
    images, labels = batch[0], one_hot(batch[1], 10).float()
    if model.training:  # mixup
        share = torch.distributions.Beta(0.2, 0.2).sample().item()
        images, labels = (share * each + (1 - share) * each.flip(0) for each in (images, labels))
    weights = CLASS_WEIGHTS.to(labels.device)
    return cross_entropy(model(images), labels, weights, reduction="sum"), (labels * weights).sum()


def metrics():
    return {"f1": MulticlassF1Score(10, average="macro")}
