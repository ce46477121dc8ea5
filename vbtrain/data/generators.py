"""Find and seed the random generators that a data set, a stream or a collate function owns."""

import gc
import inspect
import itertools
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from vbtrain.schedule.order import derive_seed

Generator = np.random.BitGenerator | np.random.RandomState | random.Random | torch.Generator

GLOBAL_GENERATORS: tuple[Generator, ...] = (torch.default_generator, np.random.mtrand._rand, random._inst)  # type: ignore[attr-defined]

_MAX_OBJECTS = 200_000
_MAX_ITEMS = 1000  # a longer container is taken to hold samples, and is not searched
_VALUES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor)
_NOT_SEARCHED = (ModuleType, CodeType, FrameType)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_given_a_seed: dict[int, Generator] = {}  # by id, those that had no seed before `seed_unseeded`


def reachable(root: Any, with_values: bool = False) -> Iterator[Any]:
    """Yield the objects that `root` refers to, nearest first, in an order that is the same in every process.

    The search follows the global variables that the user's own code names, but not those of installed packages.
    `with_values` also yields the numbers, texts and arrays.
    """
    seen = {id(root): root}
    queue = deque([root])
    while queue and len(seen) < _MAX_OBJECTS:
        current = queue.popleft()
        yield current
        for part in _parts_of(current):
            if issubclass(type(part), _VALUES):
                if with_values:
                    yield part
            elif id(part) not in seen and not issubclass(type(part), _NOT_SEARCHED):
                seen[id(part)] = part
                queue.append(part)


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    module = str(kind.__module__)
    if issubclass(kind, Generator) or (module.startswith("vbtrain.") and not module.startswith("vbtrain.tasks")):
        return ()  # a data set may refer to the engine, whose generators are not the data's
    if issubclass(kind, type):
        # An installed class is searched only for a generator that all its instances share, as in MONAI.
        wanted = object if _is_users(value.__module__) else Generator | np.random.Generator
        return [*(part for part in vars(value).values() if issubclass(type(part), wanted)), *value.__bases__]
    if kind is FunctionType:
        named = _named_globals(value) if _is_users(value.__module__) else []
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *named]
    if kind in (dict, list, tuple, set, frozenset, deque):
        return () if len(value) > _MAX_ITEMS else list(value.values() if kind is dict else value)
    referents = gc.get_referents(value)
    if len(referents) > _MAX_ITEMS:
        referents = [kind]
    # Python keeps attributes inline until `__dict__` is asked for. Asking first makes the order independent of that.
    attributes = {}
    with suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
    return [*attributes.values(), *(part for part in referents if part is not attributes)]


def _is_users(module_name: Any) -> bool:
    """Return whether a module is neither built into Python nor installed."""
    if not isinstance(module_name, str) or module_name.partition(".")[0] in ("vbtrain", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return not (file.startswith(_STANDARD_LIBRARY) or "-packages/" in file)


def _named_globals(function: FunctionType) -> list[Any]:
    """Return the global variables that a function's code names, in its own module or in another of the user's."""
    names = list(_names_in(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [value for value in values if inspect.ismodule(value) and _is_users(value.__name__)]
    return values + [vars(module).get(name) for module, name in itertools.product(modules, names)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def owned_generators(owner: Any) -> list[Generator]:
    """Return the generators that `owner` refers to, other than the global ones of torch, NumPy and `random`."""
    found: dict[int, Generator] = {}
    for value in reachable(owner):
        generator = value.bit_generator if issubclass(type(value), np.random.Generator) else value
        if issubclass(type(generator), Generator) and not isinstance(generator, random.SystemRandom):
            found[id(generator)] = generator
    for generator in (*GLOBAL_GENERATORS, np.random.mtrand._rand._bit_generator):
        found.pop(id(generator), None)
    return list(found.values())


def seed_each(generators: Sequence[Generator], seed: int) -> None:
    """Seed the generators in place, each differently from the others and from a global one with this seed."""
    for number, generator in enumerate(generators):
        _seed(generator, derive_seed("owned", seed, number))


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        if isinstance(generator._bit_generator, np.random.MT19937):
            generator.seed(seed & 0xFFFFFFFF)
        else:
            generator.set_state(np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def seed_unseeded(generators: Sequence[Generator], seed: int) -> None:
    """Seed those generators that were made without a seed.

    A seed that the user gave a stream is kept, because it may decide which samples are held out for validation.
    """
    for number, generator in enumerate(generators):
        if id(generator) in _given_a_seed or is_unseeded(generator):
            _seed(generator, derive_seed("owned", seed, number))
            _given_a_seed[id(generator)] = generator


def is_unseeded(generator: Generator) -> bool:
    """Return whether a generator took its seed from the operating system."""
    if isinstance(generator, torch.Generator):  # a new one always has the same seed
        return False
    if isinstance(generator, random.Random):
        return _has_system_entropy(generator)
    bits = generator._bit_generator if isinstance(generator, np.random.RandomState) else generator
    entropy = getattr(bits.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64  # NumPy draws 128 bits in place of a missing seed


def _has_system_entropy(generator: random.Random) -> bool:
    """Return whether a generator that has not been used yet was seeded by the operating system.

    It does not remember its seed, so this undoes the Mersenne Twister's `init_by_array`. That repeats the seed's words
    to fill 624, whereas the operating system supplies 624 different ones.
    """
    *words, next_word = generator.getstate()[1]
    state = np.array(words, np.uint32)
    constant = np.random.RandomState(19650218).get_state(legacy=False)["state"]["key"]

    def mixed_previous(values: Any, factor: int) -> Any:
        return np.roll(values ^ (values >> np.uint32(30)), 1) * np.uint32(factor)

    after_first_loop = (state + np.arange(624, dtype=np.uint32)) ^ mixed_previous(state, 1566083941)
    seed_words = after_first_loop - (constant ^ mixed_previous(after_first_loop, 1664525))
    return next_word == 624 and len(set(seed_words.tolist())) > 600


def get_states(generators: Sequence[Generator]) -> list[Any]:
    return [_get_state(generator) for generator in generators]


def _get_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_states(generators: Sequence[Generator], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, np.random.BitGenerator):
            generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)
