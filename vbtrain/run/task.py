"""Build the model, data and loss that a config names."""

import inspect
import itertools
import logging
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import IterableDataset

from vbtrain.config.explain import ConfigLocations
from vbtrain.config.schema import Config
from vbtrain.data.batches import Batches, Collate
from vbtrain.data.sources import describe_dataset
from vbtrain.devices.base import Device, seed_host
from vbtrain.dtypes import dtype_name
from vbtrain.errors import InputError
from vbtrain.names import matching, unwrapped
from vbtrain.params.buffers import find_buffers
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.order import derive_seed
from vbtrain.tasks import data, losses, models
from vbtrain.tasks.catalog import CATALOG
from vbtrain.tasks.imagefiles import NotDownloaded
from vbtrain.tasks.usercode import check_arguments, load_function

log = logging.getLogger(__name__)

_MOST_HELD = 1_000_000


@dataclass
class Task:
    model: nn.Module
    train: Any
    val: Any
    collate: Collate | None
    loss: losses.Loss
    data_info: DatasetInfo
    device: Device
    examples: Any  # for trial passes: `train`, or the first items of a stream
    own_streams: bool


def build_task(
    config: Config, locations: ConfigLocations, device: Device, download: bool = True, place: tuple[int, int] = (0, 1)
) -> Task:
    with locations.blame("data.args" if config.data.args and ":" not in config.data.name else "data"):
        if (train := _build_split(config, "train", download, place)) is None:
            raise InputError("the function returned None for the split 'train'.")
        data_info, examples = describe_dataset(train, config.data.epoch_end), train
        if data_info.size is None:
            examples = _first_of_stream(config)
    val = held_out_split(config, locations, "val", download)
    with locations.blame("data.collate"):
        collate = load_function(config.data.collate) if config.data.collate else None
    with locations.blame("loss"):
        loss = losses.load_loss(config.loss)
    with locations.blame("model"):
        model = _build_model(config, examples, collate)
    _widen(model, config.precision)
    with locations.blame("model.buffers"):
        find_buffers(model, config.model.buffers)
    if config.model.weights:
        with locations.blame("model.weights"):
            _load_weights(model, config.model.weights)
    with locations.blame("model.freeze"):
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name in matching(parameters, config.model.freeze, "freeze"):
            parameters[name].requires_grad_(False)
    own_streams = data_info.size is None and _takes_place(config.data.name)
    return Task(model.to(device.where), train, val, collate, loss, data_info, device, examples, own_streams)


def held_out_split(config: Config, locations: ConfigLocations, split: str, download: bool = True) -> Any:
    """None if it is missing or empty. A stream is read into memory, so that each sample counts once."""
    with locations.blame("data.args" if config.data.args and ":" not in config.data.name else "data"):
        found = _build_split(config, split, download)
        stream = found is not None and (isinstance(found, IterableDataset) or not hasattr(found, "__len__"))
        if stream and len(found := list(itertools.islice(_items(found), _MOST_HELD + 1))) > _MOST_HELD:
            raise InputError(f"the stream '{split}' has more than {_MOST_HELD:,} items. Cut it, or index it.")
    return found if found is not None and len(found) else None


def _items(stream: Any) -> Iterator[Any]:
    if not isinstance(stream, Iterable):
        raise InputError(f"a {type(stream).__name__} is neither a data set with a length and an index, nor iterable.")
    return iter(stream)


def _first_of_stream(config: Config) -> "_Examples":
    if config.data.loaders or (config.data.shuffle and "shuffle" in config.data.model_fields_set):
        raise InputError("a stream is read in order by the worker itself. Remove `shuffle` and `loaders`.")
    stream = _build_split(config, "train", download=True)
    if not (examples := _Examples(itertools.islice(_items(stream), 4))):
        raise InputError("the stream 'train' is empty.")
    examples.classes = getattr(stream, "classes", 0)
    return examples


class _Examples(list[Any]):
    classes: Any = 0  # so few cannot tell


def _takes_place(name: str) -> bool:
    return ":" in name and {"rank", "workers"} <= inspect.signature(load_function(name)).parameters.keys()


def _build_split(config: Config, split: str, download: bool, place: tuple[int, int] = (0, 1)) -> Any:
    name, arguments = config.data.name, dict(config.data.args)
    seed_host(derive_seed("data set", config.seed))  # the same for both splits, so that a random split agrees
    if ":" in name:
        function = load_function(name)
        arguments |= {"rank": place[0], "workers": place[1]} if _takes_place(name) else {}
        check_arguments(function, 1, arguments)
        made = function(split, **arguments)
        if place[1] > 1 and _takes_place(name) and describe_dataset(made, "carry").size:
            raise InputError("only a stream takes `rank` and `workers`. The engine shares out a data set itself.")
        return made
    if download or name not in CATALOG or name == "digits":
        return data.build_data(name, split, arguments)
    try:
        return data.build_data(name, split, arguments | {"download": False})
    except NotDownloaded:
        return data.stand_in(name) if split == "train" else None


def _build_model(config: Config, train: Any, collate: Collate | None) -> nn.Module:
    name, arguments = config.model.name, dict(config.model.args)
    if ":" in name:
        function = load_function(name)
        check_arguments(function, 0, arguments)
        seed_host(derive_seed("weights", config.seed))
        model = function(**arguments)
        if not isinstance(model, nn.Module):
            raise InputError(f"the function returned a {type(model).__name__}, not a torch.nn.Module.")
        return model.train() if not model.training else model
    sample = Batches(train, config.seed, False, collate)[range(1)]
    if not (isinstance(sample, list | tuple) and len(sample) == 2 and isinstance(sample[0], torch.Tensor)):
        raise InputError("a built-in model needs (inputs, target) samples. For others, name your own file.py:function.")
    classes = arguments.pop("classes", None) or arguments.pop("num_classes", None) or data.count_classes(train)
    if not isinstance(classes, int) or classes < 1:
        raise InputError("cannot tell how many classes the data has. Give their number as model.args.classes.")
    seed_host(derive_seed("weights", config.seed))
    return models.build_model(name, tuple(sample[0].shape[1:]), classes, arguments)


def _widen(model: nn.Module, precision: str) -> None:
    """`from_pretrained` keeps a file's 16-bit type, in which small updates would be lost."""
    if narrow := {each.dtype for each in model.parameters()} & {torch.bfloat16, torch.float16}:
        name = dtype_name(narrow.pop())
        hint = f" To compute in {name}, set `precision: {name}`." if precision == "fp32" else ""
        log.info(f"The model's {name} weights are trained and saved as float32.{hint}")
        model.float()


def _load_weights(model: nn.Module, path: str) -> None:
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None
    own = model.state_dict(keep_vars=True)
    keys = dict(zip(_bare(own), own, strict=True))
    tensors = {keys.get(bare, name): each for bare, (name, each) in zip(_bare(tensors), tensors.items(), strict=True)}
    resizable = {name for name, _ in model.named_buffers()} if any(not each.numel() for each in model.buffers()) else ()
    given = {id(own[name]) for name in tensors if name in own}  # tied weights need only one of their names
    problems = {
        "lacks": [name for name, value in own.items() if id(value) not in given and "num_batches_tracked" not in name],
        "has unknown": [name for name in tensors if name not in own],
        "has another shape for": [
            n for n, t in tensors.items() if n in own and n not in resizable and own[n].shape != t.shape
        ],
    }
    if found := [f"{kind} {', '.join(names[:5])}" for kind, names in problems.items() if names]:
        raise InputError(f"{path} does not fit the model: it {'; it '.join(found)}.")
    values: Any = OrderedDict(tensors)
    values._metadata = getattr(own, "_metadata", None)  # noqa: SLF001 (the modules' versions)
    model.load_state_dict(values, strict=False)


def _bare(names: Collection[str]) -> list[str]:
    """Without the marks of torch.compile, activation checkpointing and DistributedDataParallel."""
    plain = list(map(unwrapped, names))
    return [name.removeprefix("module.") for name in plain] if all(n.startswith("module.") for n in plain) else plain
