"""Let each replica step on its own gradient, while all workers still agree on every step."""

from collections.abc import Sequence
from dataclasses import replace

from vbtrain.comm.stats import Retry, StepStats, from_fixed, to_fixed
from vbtrain.membership.base import Membership
from vbtrain.replica import Replica
from vbtrain.strategies.base import Reduction


def reduce_locally(stats: StepStats, replicas: Sequence[Replica], membership: Membership) -> Reduction:
    """Implement `Strategy.reduce` for replicas that each live on one worker. Only statistics are exchanged."""
    for replica in replicas:
        count = replica.stats.total_count
        if not replica.weights.sums.buffer.fits(replica.stats.exponents):
            stats.retry(Retry.SCALE)
        elif count and not replica.stats.redo:
            replica.average()
        if replica.has_gradient:
            stats.replicas += 1
            stats.replica_squares += to_fixed(count * replica.square_norm)
        # Which parameters got a gradient, and how large it was, matters to each replica alone.
        stats.add(replace(replica.stats, used=0, exponents=[]))

    total = membership.exchange(stats, lambda _: None)
    if set(total.retry_reasons) <= {Retry.SCALE}:  # no retry, or only one for new scales, which need these sums
        for replica in replicas:
            replica.accept(replica.stats)
    square_norm = from_fixed(total.replica_squares) / total.total_count if total.replicas else 0.0
    return Reduction(total, bool(total.replicas) and not total.redo, square_norm)
