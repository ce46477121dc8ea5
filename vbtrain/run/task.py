"""Build the model, data and loss that a config names."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from vbtrain.config.explain import ConfigLocations
from vbtrain.config.schema import Config
from vbtrain.data.batches import Collate
from vbtrain.data.given import GivenItems, locate_item
from vbtrain.data.reader import StreamReader
from vbtrain.data.sources import describe_dataset
from vbtrain.data.weights import sample_weights
from vbtrain.devices.base import Device, seed_host
from vbtrain.errors import InputError
from vbtrain.run.model import build_model
from vbtrain.run.tokenizer import tokenizer_name
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.order import derive_seed
from vbtrain.schedule.skips import NO_SKIPS
from vbtrain.tasks import data, losses
from vbtrain.tasks.catalog import CATALOG, LANGUAGE_DATA
from vbtrain.tasks.imagefiles import NotDownloaded
from vbtrain.tasks.lm.data import language_data
from vbtrain.trainer.preflight.cutting import STREAM_EXAMPLES
from vbtrain.usercode import call_builtin, check_arguments, load_function

_MAX_HELD_OUT_ITEMS = 1_000_000


@dataclass
class Task:
    """The model, data and loss of a run."""

    model: nn.Module
    train: Any
    val: Any
    collate: Collate | None
    loss: losses.Loss
    data_info: DatasetInfo
    device: Device
    examples: Any  # for trial passes: `train`, or the first items of a stream
    own_streams: bool
    weights: Any = None  # of each sample of `train`


def build_task(
    config: Config,
    locations: ConfigLocations,
    device: Device,
    download: bool = True,
    place: tuple[int, int] = (0, 1),
    weightless: bool = False,
) -> Task:
    """Build the task that a config names. `place` is the worker's rank and the number of workers.

    A model that is to be sharded stays on the host, and a `weightless` one on the meta device.
    """
    train = training_split(config, locations, place, download)
    data_info, weights = describe_training_set(config, locations, train)
    with locations.errors_at(_data_key(config)):
        examples = train
        if data_info.size is None:
            examples = _first_of_stream(config)
    val = held_out_split(config, locations, "val", download)
    collate = load_collate(config, locations)
    with locations.errors_at("loss"):
        loss = losses.load_loss(config.loss)
    if config.model.name == "causal-lm" and loss is losses.cross_entropy:
        loss = losses.language_loss
    model = build_model(config, locations, examples, collate, weightless)
    if config.model.shards == 1 and not weightless:
        model.to(device.torch_device)
    streams = data_info.size is None and own_streams(config)
    return Task(model, train, val, collate, loss, data_info, device, examples, streams, weights)


def training_split(
    config: Config, locations: ConfigLocations, place: tuple[int, int] = (0, 1), download: bool = True
) -> Any:
    """Return the data to train on. `place` is the worker's rank and the number of workers."""
    with locations.errors_at(_data_key(config)):
        train = _build_split(config, "train", download, place)
        if train is None:
            raise InputError("the function returned None for the split 'train'.")
    return train


def describe_training_set(config: Config, locations: ConfigLocations, train: Any) -> tuple[DatasetInfo, Any]:
    """Return the description of the data to train on, and its samples' weights if it has any."""
    section = config.data
    given = bool(config.batch.given)
    describe = partial(describe_dataset, train, section.epoch_end, config.seed, section.shuffle, given=given)
    with locations.errors_at(_data_key(config)):
        data_info = describe()
    if section.weights is None:
        return data_info, None
    with locations.errors_at("data.weights"):
        weights = sample_weights(train, section.weights, config.seed, section.shuffle) if data_info.size else ()
        return describe(weights=weights), weights


def load_collate(config: Config, locations: ConfigLocations) -> Collate | None:
    with locations.errors_at("data.collate"):
        return load_function(config.data.collate) if config.data.collate else None


def own_streams(config: Config) -> bool:
    """Return whether the data's function makes a separate stream for each worker."""
    return _takes_rank_and_workers(config.data.name)


def _data_key(config: Config) -> str:
    """Return the config key under which an error in the data is reported."""
    return "data.args" if config.data.args and ":" not in config.data.name else "data"


def held_out_split(config: Config, locations: ConfigLocations, split: str, download: bool = True) -> Any:
    """Return a split to evaluate on, or None if it is missing or empty.

    A stream is read into memory, so that each sample counts once.
    """
    with locations.errors_at(_data_key(config)):
        dataset = _build_split(config, split, download)
        is_stream = dataset is not None and (isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"))
        if is_stream:
            dataset = _first_items(config, dataset, _MAX_HELD_OUT_ITEMS + 1)
            if len(dataset) > _MAX_HELD_OUT_ITEMS:
                raise InputError(
                    f"the stream '{split}' has more than {_MAX_HELD_OUT_ITEMS:,} items. Shorten it, or return a data "
                    "set with `__len__` and `__getitem__`."
                )
    return dataset if dataset is not None and len(dataset) else None


def _first_items(config: Config, stream: Any, count: int) -> list[Any]:
    if not isinstance(stream, Iterable):
        raise InputError(f"a {type(stream).__name__} is neither a data set with a length and an index, nor iterable.")
    return StreamReader(stream, config.seed).take(count)


def _first_given_samples(config: Config, stream: Any, count: int) -> list[Any]:
    """Return up to `count` samples of the first step that has any."""
    if ":" not in config.data.name:
        raise InputError("`batch.given` needs your own data function, whose items are lists of a step's samples.")
    given = GivenItems(stream, config.seed, Device())
    samples: list[Any] = []

    def sizes(index: int) -> list[int] | None:
        item = given.get(index)
        if item is not None:
            samples.extend(item[row] for row in range(min(count, len(item))))
        return None if item is None else [len(item)]

    locate_item(0, 0, NO_SKIPS, sizes)
    return samples


def _first_of_stream(config: Config) -> "_Examples":
    """Return the first few items of a fresh copy of the training stream, for trial passes."""
    if config.data.shuffle and "shuffle" in config.data.model_fields_set:
        raise InputError("a stream is read in its own order. Remove `shuffle`, and shuffle within the stream.")
    stream = _build_split(config, "train", download=True)
    read = _first_given_samples if config.batch.given else _first_items
    examples = _Examples(read(config, stream, STREAM_EXAMPLES))
    if not examples:
        raise InputError("the stream 'train' is empty.")
    examples.classes = getattr(stream, "classes", 0)
    return examples


class _Examples(list[Any]):
    """The first items of a stream."""

    classes: Any = 0  # as the stream states it, since so few items cannot show the number of classes


def _takes_rank_and_workers(name: str) -> bool:
    return ":" in name and {"rank", "workers"} <= inspect.signature(load_function(name)).parameters.keys()


def _build_split(config: Config, split: str, download: bool, place: tuple[int, int] = (0, 1)) -> Any:
    """Build one split of the data. Without `download`, a built-in training set that is missing gets a stand-in."""
    name = config.data.name
    arguments = dict(config.data.args)
    seed_host(derive_seed("data set", config.seed))  # the same for both splits, so that a random split agrees
    if ":" in name:
        function = load_function(name)
        if _takes_rank_and_workers(name):
            arguments |= {"rank": place[0], "workers": place[1]}
        check_arguments(function, 1, arguments)
        dataset = function(split, **arguments)
        if (
            place[1] > 1
            and _takes_rank_and_workers(name)
            and describe_dataset(dataset, "carry", given=bool(config.batch.given)).size
        ):
            raise InputError("only a stream takes `rank` and `workers`. The engine shares out a data set itself.")
        return dataset
    if name in LANGUAGE_DATA:
        tokenizer = tokenizer_name(config)
        if not tokenizer:
            raise InputError("name a `tokenizer`: a hub name, a folder, or `bytes`.")
        return call_builtin(language_data, name, split, **arguments | {"tokenizer": tokenizer})
    if download or name not in CATALOG or name == "digits":
        return data.build_data(name, split, arguments)
    try:
        return data.build_data(name, split, arguments | {"download": False})
    except NotDownloaded:
        return data.stand_in(name) if split == "train" else None
