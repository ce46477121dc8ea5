"""Plan which samples of a step one worker processes, and define the interface that provides them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from vbtrain.data.lengths import deal_by_cost, group_by_length
from vbtrain.options.engine import EngineOptions
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import Position, RankAssignment, even_sizes, pieces, shares_by_speed
from vbtrain.schedule.progress import Progress
from vbtrain.sizes import Tokens


@dataclass(frozen=True)
class StepPlan:
    """One step's samples and micro-batches, as one worker sees them."""

    span: Positions  # the whole step's positions in the sample stream
    micro_batches: int  # the total over all workers
    local: list[tuple[int, Positions]]  # the index and the positions of each of this worker's micro-batches
    tokens: tuple[int, int] | None = None  # for a batch in tokens: the step's tokens, and this worker's
    widths: dict[int, int] = field(default_factory=dict)  # with `micro` in tokens: each micro-batch's longest sample
    replicas: int = 0  # if the batch is split among replicas: a micro-batch's index modulo this is its replica

    @property
    def size(self) -> int:
        """Return the batch size, in tokens or in samples, whichever the batch is given in."""
        return self.tokens[0] if self.tokens else len(self.span)

    def split(self, largest: int | None) -> list[tuple[tuple[int, ...], Positions]]:
        """Return the seed key and positions of each of this worker's micro-batches, splitting any above `largest`."""
        passes: list[tuple[tuple[int, ...], Positions]] = []
        for number, positions in self.local:
            max_samples = max(1, largest // self.widths.get(number, 1)) if largest else len(positions)
            piece_count = -(-len(positions) // max_samples)
            for piece, cut in enumerate(pieces(positions, even_sizes(len(positions), piece_count))):
                seed_key = (number, piece) if piece else (number,)
                passes.append((seed_key, cut))
        return passes


class Planner:
    """Computes a step's plan, which depends only on the position, the batch size and the workers."""

    def __init__(self, progress: Progress, options: EngineOptions, noise: Callable[[], bool]) -> None:
        self._progress = progress
        self._options = options
        self._noise = noise

    def cut(self, samples: int, workers: int) -> list[int]:
        """Return the micro-batch sizes for this many samples and workers."""
        return self._options.cut(samples, workers, self._noise())

    def plan(self, position: Position, batch: int, assignment: RankAssignment) -> StepPlan:
        """Return the plan for a step of size `batch` that starts at `position`."""
        progress = self._progress
        skips = progress.curriculum.skips
        if not progress.config.in_tokens:
            return self.deal(position, position.span(batch, progress.drop_at, skips), assignment)
        span, tokens = progress.data_info.tokens.take(position.offset, batch, skips)
        plan = self.deal(position, span, assignment)
        local_tokens = sum(int(progress.data_info.tokens.counts(positions).sum()) for _, positions in plan.local)
        return replace(plan, tokens=(tokens, local_tokens))

    def deal(self, position: Position, span: Positions, assignment: RankAssignment) -> StepPlan:
        """Split `span` into micro-batches, and assign this worker its share."""
        if assignment.replicas:
            return self._deal_to_replicas(position, span, assignment)
        if isinstance(self._options.micro, Tokens):
            return self._deal_by_length(position, span, assignment)
        if self._options.takes_share_whole and len(assignment.speeds) > 1:
            shares = shares_by_speed(len(span), assignment.speeds)
            if min(shares) > 1:
                own = pieces(span, shares)[assignment.rank]
                return StepPlan(span, len(shares), [(assignment.rank, own)])
        cuts = pieces(span, self.cut(len(span), assignment.size))
        return StepPlan(span, len(cuts), [(n, cuts[n]) for n in assignment.share(len(cuts), position)])

    def keep_parts(self, span: Positions, counts: list[int], rank: int) -> StepPlan:
        """Plan a step to which each worker has brought so many samples of its own."""
        cuts = [self.cut(count, 1) for count in counts]
        local = pieces(pieces(span, counts)[rank], cuts[rank])
        return StepPlan(span, sum(map(len, cuts)), list(enumerate(local, sum(map(len, cuts[:rank])))))

    def _deal_to_replicas(self, position: Position, span: Positions, assignment: RankAssignment) -> StepPlan:
        """Plan each replica's part as if for a single worker, and keep those of this worker's replicas."""
        replicas = assignment.replicas
        total = 0
        local: list[tuple[int, Positions]] = []
        widths: dict[int, int] = {}
        for replica, part in enumerate(assignment.parts(span)):
            plan = self.deal(position, part, RankAssignment()) if part else StepPlan(part, 0, [])
            total += plan.micro_batches
            if replica % assignment.size == assignment.rank:
                local += [(replica + replicas * number, positions) for number, positions in plan.local]
                widths |= {replica + replicas * number: width for number, width in plan.widths.items()}
        return StepPlan(span, total, local, widths=widths, replicas=replicas)

    def _deal_by_length(self, position: Position, span: Positions, assignment: RankAssignment) -> StepPlan:
        """Group the samples by length into micro-batches of `micro` tokens, and assign those by cost."""
        lengths = self._progress.data_info.tokens.lengths(span)
        groups = group_by_length(lengths, self._options.micro)
        min_groups = 0
        if not self._options.exact:  # every worker should have a micro-batch, and measuring noise takes two
            min_groups = min(len(span), max(assignment.size, 2 if self._noise() else 0))
        while len(groups) < min_groups:
            largest = max(range(len(groups)), key=lambda n: lengths[groups[n]].sum() if len(groups[n]) > 1 else 0)
            half = len(groups[largest]) // 2
            groups[largest : largest + 1] = groups[largest][:half], groups[largest][half:]
        shapes = [(len(group), int(lengths[group[0]])) for group in groups]
        numbers = deal_by_cost(shapes, assignment, position.micro_batches)
        local: list[tuple[int, Positions]] = [(n, tuple(span[row] for row in groups[n].tolist())) for n in numbers]
        return StepPlan(span, len(groups), local, widths={n: shapes[n][1] for n in numbers})


class Source(Protocol):
    """Provides the plan and the micro-batches of each step."""

    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        """Return the next step's plan, or None if the data has ended."""

    def fetch(self, positions: Positions) -> Any:
        """Return the batch at these positions."""

    def first_samples(self, count: int) -> list[Any]:
        """Return up to `count` of the samples that this worker has read for the planned step, if it reads a stream."""

    def prefetch(self) -> None:
        """Prepare what can be known of the step after the planned one."""

    def commit(self) -> None:
        """Mark the planned step's samples as consumed."""

    def close(self) -> None: ...
