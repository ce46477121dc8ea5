"""Turn the option `weights` into a weight for each sample of a data set."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from vbtrain.devices.base import seed_host
from vbtrain.errors import InputError
from vbtrain.schedule.order import derive_seed
from vbtrain.schedule.sampling import mixed_sources
from vbtrain.usercode import check_arguments, load_function

SampleWeights = str | Callable[[Any], ArrayLike] | ArrayLike | None

_MAX_SAMPLES_READ = 100_000  # to find their labels
_LABEL_KEYS = ("label", "labels", "target")
_OWN_FUNCTION = "Give `weights` a function from the data set to a weight for each sample."


def sample_weights(dataset: Any, weights: SampleWeights, seed: int, shuffle: bool) -> NDArray[np.float64]:
    """Return the checked weights. `weights` is "balanced", a function or its name, or the weights themselves."""
    if not shuffle:
        raise InputError("`weights` draws samples at random, so it cannot go with `shuffle: false`. Remove one.")
    if len(mixed_sources(dataset)) > 1:
        raise InputError("A mixture is drawn by the `weight` of each source. Remove `weights`.")
    if isinstance(weights, str):
        if weights != "balanced" and ":" not in weights:
            raise InputError(f"`weights` is `balanced` or file.py:function, not {weights!r}.")
        weights = _balanced if weights == "balanced" else load_function(weights)
    if callable(weights):
        check_arguments(weights, 1, {})
        seed_host(derive_seed("sample weights", seed))
        weights = weights(dataset)
    try:
        values = _as_array(weights).astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(f"`weights` must be numbers, and not {weights!r:.60}.") from None
    if values.shape != (len(dataset),):
        raise InputError(
            f"`weights` must have one number for each of the {len(dataset):,} samples, and has the shape "
            f"{values.shape}. For a weight per class, index those by the labels."
        )
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise InputError(f"The weight of sample {bad[0]:,} is {values[bad[0]]}. A weight is a number from 0 up.")
    if not values.any():
        raise InputError("All `weights` are 0, so no sample can be drawn.")
    return values / values.max()  # so that their sum is finite


def _as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        return (values.detach().cpu().double() if values.is_floating_point() else values.cpu()).numpy()
    return np.asarray(values)


def _balanced(dataset: Any) -> NDArray[np.float64]:
    """Return weights under which all classes are drawn equally often."""
    labels = _labels(dataset)
    are_discrete = labels.dtype.kind in "biuU" or (labels.dtype.kind == "f" and (labels == labels.round()).all())
    if labels.size != len(dataset) or not are_discrete:
        raise InputError(f"`balanced` needs one class for each sample, which this data lacks. {_OWN_FUNCTION}")
    _, classes, counts = np.unique(labels.reshape(-1), return_inverse=True, return_counts=True)
    if len(counts) == len(labels) > 2:
        raise InputError(
            f"`balanced` has found a different class for every sample, so the labels may be ids. {_OWN_FUNCTION}"
        )
    return 1 / counts[classes]


def _labels(dataset: Any) -> NDArray[Any]:
    """Return each sample's label, without reading the samples if the data set lists its labels."""
    if type(dataset) is Subset:
        return _labels(dataset.dataset)[_as_array(dataset.indices)]
    if type(dataset) is ConcatDataset:
        return np.concatenate([_labels(part) for part in dataset.datasets])
    if type(dataset) is TensorDataset:
        return _as_array(dataset.tensors[-1])
    if (targets := getattr(dataset, "targets", None)) is not None:
        transform = getattr(dataset, "target_transform", None)  # torchvision's, which may merge classes
        return np.array(list(map(transform, _as_array(targets).tolist()))) if transform else _as_array(targets)
    if columns := [key for key in _LABEL_KEYS if key in getattr(dataset, "column_names", ())]:  # Hugging Face's
        return _stack_labels(list(dataset.with_format(None)[columns[0]]))
    if len(dataset) > _MAX_SAMPLES_READ:
        raise InputError(
            f"`balanced` reads at most {_MAX_SAMPLES_READ:,} samples to find their classes. Give the data set "
            "`targets`, a list of those."
        )
    return _stack_labels([_label_of(dataset[index]) for index in range(len(dataset))])


def _label_of(sample: Any) -> Any:
    if isinstance(sample, Mapping) and (keys := [key for key in _LABEL_KEYS if key in sample]):
        return sample[keys[0]]
    if isinstance(sample, list | tuple) and len(sample) > 1:
        return sample[1]
    raise InputError(f"`balanced` needs pairs of an input and a class, or samples with a `label`. {_OWN_FUNCTION}")


def _stack_labels(labels: list[Any]) -> NDArray[Any]:
    """Return the labels as one array, which is empty unless each is a single value."""
    arrays = [_as_array(label).reshape(-1) for label in labels]
    return np.concatenate(arrays) if all(len(array) == 1 for array in arrays) else np.zeros(0)
