"""Compute the exact norm and the checksum of sharded tensors, with the same bits as on one worker's flat buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.stats import Fixed
from vbtrain.params.bits import bits
from vbtrain.params.layout import BLOCK
from vbtrain.params.norms import exact_square_norm


class ExactNorm:
    """Computes the exact squared norm over the blocks that the unsharded flat buffer would have.

    A block that lies within one shard of a tensor is summed by that shard's worker. The other blocks are assembled with
    an all-reduce, and summed by the first worker.
    """

    def __init__(self, spans: Sequence[Sequence[range]], comm: Communicator) -> None:
        """Take from `spans`, for each worker, where its shard of each tensor would lie in the flat buffer."""
        edge_blocks = {
            end // BLOCK
            for worker_spans in spans
            for span in worker_spans
            for end in (span.start, span.stop)
            if end % BLOCK
        }
        self._edge_rows = {block: row for row, block in enumerate(sorted(edge_blocks))}
        self._local_spans = spans[comm.rank]
        self._comm = comm

    def local_square_norm(self, shards: Sequence[Tensor]) -> Fixed:
        """Return this worker's term of the squared norm. All workers of the shard group must call this."""
        edges = shards[0].new_zeros(len(self._edge_rows), BLOCK)
        inner = []
        for span, values in zip(self._local_spans, shards, strict=True):
            head = min(len(span), -span.start % BLOCK)
            tail = (len(span) - head) % BLOCK
            first, middle, last = values.split([head, len(span) - head - tail, tail])
            inner.append(middle)
            for start, piece in ((span.start, first), (span.stop - tail, last)):
                if len(piece):
                    edges[self._edge_rows[start // BLOCK], start % BLOCK :][: len(piece)] = piece
        self._comm.all_reduce(edges.view(-1))  # each element is nonzero on at most one worker, so nothing is rounded
        return exact_square_norm([*inner, edges.view(-1)] if self._comm.rank == 0 else inner)


def word_sum(values: Tensor, start: int) -> Tensor:
    """Return what a slice that begins at element `start` adds to the sum of its tensor's 64-bit words, modulo 2**64."""
    if values.itemsize == 8:
        return bits(values).sum()
    low, high = (bits(values[first::2]).to(torch.int64) for first in (start % 2, 1 - start % 2))
    return low.bitwise_and_(0xFFFFFFFF).sum() + (high.sum() << 32)
