"""Copy a worker's share of a checkpoint into the host's memory, so that training goes on while it is written."""

from collections.abc import Mapping

import psutil
import torch
from torch import Tensor

from vbtrain.checkpoint.tensorfile import file_header, storage_order
from vbtrain.comm.communicator import tensor_pieces
from vbtrain.comm.group import WorkerGroup
from vbtrain.devices.base import HOST, Device, is_out_of_memory
from vbtrain.devices.free_memory import free_memory

_BLOCK_BYTES = 64 << 20  # a power of two, since torch rounds the size of pinned memory up to one
_ALWAYS_COPIED_BYTES = 16 << 20
_SHARE_OF_FREE_MEMORY = 0.5  # the most that the copies of a host's workers may take


class Staging:
    """Holds a copy of one safetensors file in blocks of host memory.

    The next save reuses the blocks, because the first writes to new memory are slow.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: list[Tensor] = []

    def has_room(self, size: int, group: WorkerGroup) -> bool:
        """Return whether this host has room for a copy of `size` bytes beside those of its other workers.

        All workers call this, and those of a host get the same answer for a large copy.
        """
        if max(group.gather_on_host(size)) <= _ALWAYS_COPIED_BYTES:
            return True
        kept = sum(block.nbytes for block in self._blocks)
        # The kept blocks are reused, which adds room, and the next step needs its peak memory again, which takes some.
        answers = group.gather_on_host([size, kept - self._memory_of_a_step(), free_memory(HOST, sharers=1)])
        sizes, extra_room, free = zip(*answers, strict=True)
        return size <= _ALWAYS_COPIED_BYTES or sum(sizes) <= _SHARE_OF_FREE_MEMORY * (min(free) + sum(extra_room))

    def _memory_of_a_step(self) -> int:
        """Return the bytes that are free between steps, but that the next step will take again."""
        if self._device.torch_device != HOST:
            return 0
        return max(0, self._device.peak_memory() - psutil.Process().memory_info().rss)

    def copy(self, tensors: Mapping[str, Tensor]) -> list[memoryview] | None:
        """Return the tensors as the consecutive pieces of a file, or None if the memory cannot be had.

        The pieces are valid until the next call.
        """
        try:
            filled = self._fill_blocks(tensors)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
        finally:
            if any(tensor.is_cuda for tensor in tensors.values()):
                self._device.synchronize()
        return [memoryview(file_header(tensors)), *(block.numpy().data for block in filled)]

    def _fill_blocks(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Start the copies, and return the part of each block that they fill."""
        left = sum(tensor.nbytes for tensor in tensors.values())
        ends: list[int] = []  # for each block
        for name in storage_order(tensors):  # wider types come first, so every piece is aligned
            for piece in tensor_pieces(tensors[name]) if tensors[name].numel() else ():
                if not ends or ends[-1] + piece.nbytes > len(self._blocks[len(ends) - 1]):
                    self._provide_block(len(ends), min(_BLOCK_BYTES, left))
                    ends.append(0)
                place = self._blocks[len(ends) - 1][ends[-1] : ends[-1] + piece.nbytes]
                # Only this worker's GPU is synchronised afterwards, so a copy from any other must block.
                is_awaited = piece.is_cuda and piece.device == self._device.torch_device
                place.view(piece.dtype).view(piece.shape).copy_(piece, non_blocking=is_awaited)
                ends[-1] += piece.nbytes
                left -= piece.nbytes
        return [block[:end] for block, end in zip(self._blocks, ends, strict=False)]

    def _provide_block(self, index: int, size: int) -> None:
        if index == len(self._blocks) or len(self._blocks[index]) < size:
            with torch.inference_mode(False):  # or a later save outside that mode could not write to it
                self._blocks[index:] = [self._device.host_tensor([size], torch.uint8)]

    def release(self) -> None:
        """Give the memory back, once any write from it has ended."""
        self._blocks = []
