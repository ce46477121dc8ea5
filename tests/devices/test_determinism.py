"""Exact mode needs a deterministic kernel for every operation."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.oracle import dataset, network, sgd, summed_loss
from vbtrain import Engine, InputError, Trainer
from vbtrain.tasks.losses import cross_entropy
from vbtrain.tasks.models import build_model
from vbtrain.tasks.pooling import pool_along

# The operations that raise on CUDA under `torch.use_deterministic_algorithms`, and that image or text models may use.
NO_CUDA_KERNEL = ("adaptive_avg_pool", "adaptive_max_pool", "avg_pool3d", "nll_loss2d", "reflection_pad", "cumsum")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_an_operation_without_one_is_named_before_training(deterministic):
    def loss(model, batch):
        torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))  # this has no deterministic CPU kernel
        return summed_loss(model, batch), len(batch[0])

    model = network()
    with Engine(model, sgd(model), [8], exact=True) as engine:
        with pytest.raises(InputError, match=r"put_ does not have a deterministic.*turn `exact` off"):
            Trainer(engine, loss, dataset()).fit()
        assert engine.step == 0 and torch.are_deterministic_algorithms_enabled()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(str(func))
        return func(*args, **kwargs or {})


def without_kernel(model, inputs, targets):
    """The meta device stands in for an accelerator."""
    with Operations() as seen:
        cross_entropy(model.to("meta"), (inputs.to("meta"), targets.to("meta")))[0].backward()
    return {name for name in seen.names if any(part in name for part in NO_CUDA_KERNEL)}


@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet20", "gpt", "resnet18", "vgg11", "alexnet"])
def test_built_in_models_use_no_such_operation(deterministic, name):
    tokens = torch.zeros(2, 8, dtype=torch.long)
    inputs, targets = (tokens, tokens) if name == "gpt" else (torch.zeros(2, 1, 8, 8), tokens[:, 0])
    with torch.device("meta"):
        model = build_model(name, tuple(inputs.shape[1:]), 10, {})
    assert not without_kernel(model, inputs, targets)


def test_nor_does_cross_entropy_with_classes_in_the_second_dimension(deterministic):
    images, targets = torch.zeros(2, 1, 8, 8), torch.zeros(2, 8, 8, dtype=torch.long)
    assert not without_kernel(nn.Conv2d(1, 3, 1), images, targets)
    assert without_kernel(
        nn.Sequential(nn.Conv2d(1, 3, 1), nn.AdaptiveAvgPool2d(8)), images.repeat(1, 1, 2, 2), targets
    )


@pytest.mark.parametrize(("size", "pooled"), [((1, 1), (7, 7)), ((13, 9), (6, 6)), ((7, 4), (7, 3))])
def test_the_pooling_that_stands_in_equals_torchs(size, pooled):
    images = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    ours = pool_along(pool_along(images, -2, pooled[0]), -1, pooled[1])
    assert_close(ours, nn.functional.adaptive_avg_pool2d(images, pooled))
