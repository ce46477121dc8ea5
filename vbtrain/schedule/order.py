"""Compute the order of samples and the random seeds, as pure functions.

Every checkpoint depends on these values, so they use no library's random generator and must never change.
"""

import functools
import hashlib

import numpy as np
from numpy.typing import NDArray

Positions = range | tuple[int, ...]  # positions in the sample stream, which is all epochs laid end to end

_ROUNDS = 8
_BLOCK = 4096


def derive_seed(*parts: object) -> int:
    """Return a 63-bit hash of the parts."""
    digest = hashlib.blake2b(":".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the finaliser of SplitMix64 (Steele, Lea and Flood 2014)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permute(places: NDArray[np.integer], size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Map `places` through this epoch's permutation of range(size), a Feistel network with cycle walking."""
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half_bits)) - 1)
    keys = [np.uint64(derive_seed("order", seed, epoch, round_index)) for round_index in range(_ROUNDS)]
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left = values[pending] >> half_bits
        right = values[pending] & mask
        for key in keys:
            left, right = right, left ^ (scramble(right + key) & mask)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


@functools.lru_cache(maxsize=8)
def _shuffled_block(size: int, seed: int, epoch: int, block: int) -> NDArray[np.int64]:
    """Return one block of `_BLOCK` consecutive entries of an epoch's permutation."""
    return permute(np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK)), size, seed, epoch)


def sample_indices(positions: range, size: int, seed: int, shuffle: bool) -> NDArray[np.int64]:
    """Return the data set indices at these positions of the sample stream."""
    if not shuffle:
        return np.arange(positions.start, positions.stop) % size
    parts = []
    position = positions.start
    while position < positions.stop:
        epoch, within_epoch = divmod(position, size)
        block, offset = divmod(within_epoch, _BLOCK)
        parts.append(_shuffled_block(size, seed, epoch, block)[offset : offset + positions.stop - position])
        position += len(parts[-1])
    return np.concatenate(parts)


def sample_seeds(positions: Positions, seed: int) -> NDArray[np.uint64]:
    """Return the seed for each sample's augmentation."""
    values = np.arange(positions.start, positions.stop) if isinstance(positions, range) else np.array(positions)
    return scramble(values.astype(np.uint64) + np.uint64(derive_seed("data", seed)))
