"""Stand in for `optimizer.state` while the engine holds that state in another form."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor


class StatePlaceholder(defaultdict[Tensor, Any]):
    """Hands every read and write to the dictionary that `fetch` returns, which has the state in torch's usual form."""

    fetch: Callable[[], dict[Tensor, Any]]


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda placeholder, *arguments: getattr(placeholder.fetch(), name)(*arguments)


for _name in (
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__iter__", "__len__"),
    *("get", "setdefault", "update", "pop", "popitem", "clear", "copy", "keys", "values", "items"),
):
    setattr(StatePlaceholder, _name, _forwarding(_name))
