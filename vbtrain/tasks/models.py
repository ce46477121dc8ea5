"""Build the built-in models to fit the shape and classes of the data."""

import itertools
import math
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from vbtrain.errors import InputError, suggest
from vbtrain.tasks.gpt import GPT
from vbtrain.tasks.pooling import replace_adaptive_pooling
from vbtrain.usercode import call_builtin

Shape = tuple[int, ...]
Probability = Annotated[float, Field(ge=0, lt=1)]


def mlp(
    shape: Shape, classes: int, hidden: list[PositiveInt] | PositiveInt = 256, dropout: Probability = 0.0
) -> nn.Module:
    widths = [math.prod(shape), *([hidden] if isinstance(hidden, int) else hidden)]
    layers: list[nn.Module] = [nn.Flatten()]
    for in_features, out_features in itertools.pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
        if dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


def cnn(
    shape: Shape,
    classes: int,
    channels: tuple[PositiveInt, ...] = (16, 32),
    hidden: PositiveInt = 128,
    dropout: Probability = 0.3,
) -> nn.Module:
    depth, height, width = _require_image_shape(shape)
    layers: list[nn.Module] = []
    for in_channels, out_channels in itertools.pairwise((depth, *channels)):
        # Pooling before the ReLU gives the same values for a quarter of its work.
        layers += [
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.MaxPool2d(2),
            nn.ReLU(),
        ]
        depth = out_channels
        height //= 2
        width //= 2
    if not height * width:
        raise InputError(f"{len(channels)} blocks pool a {shape[1]}x{shape[2]} image to nothing. Use fewer `channels`.")
    head = [nn.Dropout(dropout), nn.Linear(depth * height * width, hidden), nn.ReLU(), nn.Linear(hidden, classes)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


class _Residual(nn.Module):
    """This is a basic ResNet block. One that adds channels halves the resolution, and zero-pads its shortcut."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.widen = out_channels - in_channels
        self.body = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, 2 if self.widen else 1, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.widen)) if self.widen else x
        return torch.relu(self.body(x) + shortcut)


def resnet20(shape: Shape, classes: int) -> nn.Module:
    """Return the CIFAR network of He et al. 2016, with its parameter-free shortcuts."""
    stem = [nn.Conv2d(_require_image_shape(shape)[0], 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    blocks = itertools.starmap(_Residual, itertools.pairwise([16] * 4 + [32] * 3 + [64] * 3))
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    return model


def gpt(
    shape: Shape,
    classes: int,
    layers: PositiveInt = 4,
    width: PositiveInt = 128,
    heads: PositiveInt = 4,
    dropout: Probability = 0.0,
) -> nn.Module:
    if len(shape) != 1:
        raise InputError(f"gpt needs sequences of token ids, such as the data `text`, not samples of shape {shape}.")
    if width % heads:
        raise InputError(f"the width, {width}, must be a multiple of the heads, {heads}.")
    return GPT(classes, shape[0], layers, width, heads, dropout)


BUILT_IN: dict[str, Any] = {"mlp": mlp, "cnn": cnn, "resnet20": resnet20, "gpt": gpt}


def check_name(name: str) -> None:
    if name not in (*BUILT_IN, "causal-lm"):
        import torchvision

        known = torchvision.models.list_models(torchvision.models)
        if name not in known:
            raise InputError(f"unknown model '{name}'. {suggest(name, [*BUILT_IN, 'causal-lm', *known])}")


def build_model(name: str, shape: Shape, classes: int, arguments: dict[str, Any]) -> nn.Module:
    """Return a built-in or torchvision model for samples of this shape."""
    check_name(name)
    if name in BUILT_IN:
        return call_builtin(BUILT_IN[name], shape, classes, **arguments)
    return _torchvision_model(name, _require_image_shape(shape), classes, arguments)


def _torchvision_model(name: str, shape: Shape, classes: int, arguments: dict[str, Any]) -> nn.Module:
    """Return torchvision's model with its own parameters, so that its weights load elsewhere.

    A hook expands the images to three channels, and resizes them if the model cannot take their size.
    """
    import torchvision

    if shape[0] not in (1, 3):
        raise InputError(f"{name} takes images of 1 or 3 channels, not {shape[0]}.")
    if arguments.get("weights") or arguments.get("pretrained"):
        raise InputError("torchvision's weight files are pickles. Give a safetensors file as `model.weights`.")
    single_output = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    try:
        model = torchvision.models.get_model(name, num_classes=classes, **single_output | arguments).eval()
    except TypeError as error:
        raise InputError(f"{error}. Check `model.args`.") from None
    replace_adaptive_pooling(model)
    for size in (shape[1:], (32, 32), (64, 64), (96, 96), (224, 224), (299, 299)):
        with model.register_forward_pre_hook(partial(_fit_images, size)), torch.no_grad():
            try:
                model(torch.zeros(1, *shape))
            except (RuntimeError, AssertionError, ValueError):
                continue
        model.register_forward_pre_hook(partial(_fit_images, size))
        return model.train()
    raise InputError(f"{name} cannot take images of shape {shape}. Choose another model.")


def _fit_images(size: Shape, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    """Resize a model's input images to `size`, and expand them to three channels."""
    images = inputs[0]
    if images.shape[2:] != size:
        images = nn.functional.interpolate(images, size, mode="bilinear")
    return (images.expand(-1, 3, -1, -1),)


def _require_image_shape(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise InputError(f"this model needs images of shape (channels, height, width), not {shape}. Try `mlp`.")
    return shape
