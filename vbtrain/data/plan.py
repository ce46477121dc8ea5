"""One step's samples as one worker sees them, and what provides them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from vbtrain.data.lengths import deal_by_cost, group_by_length
from vbtrain.options.engine import EngineOptions
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import Position, RankAssignment, consecutive, even_sizes
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.tokens import Tokens


@dataclass(frozen=True)
class StepPlan:
    span: range  # the whole step's positions in the stream of samples
    micro_batches: int  # over all workers
    own: list[tuple[int, Positions]]  # this worker's: their numbers and positions
    tokens: tuple[int, int] | None = None  # of a batch in tokens: the step's, and this worker's
    widths: dict[int, int] = field(default_factory=dict)  # with `micro` in tokens: each one's longest sample
    replicas: int = 0  # if each has a part: a micro-batch's number, modulo this, is its replica's

    @property
    def size(self) -> int:
        """The batch, in its own unit."""
        return self.tokens[0] if self.tokens else len(self.span)

    def split(self, largest: int | None) -> list[tuple[tuple[int, ...], Positions]]:
        """This worker's micro-batches, each cut further if it is above `largest`, with the keys of their seeds."""
        pieces: list[tuple[tuple[int, ...], Positions]] = []
        for number, positions in self.own:
            max_samples = max(1, largest // self.widths.get(number, 1)) if largest else len(positions)
            for piece, cut in enumerate(consecutive(0, even_sizes(len(positions), -(-len(positions) // max_samples)))):
                pieces.append(((number, piece) if piece else (number,), positions[cut.start : cut.stop]))
        return pieces


class Planner:
    """A step's plan is a function of the position, the batch and the workers."""

    def __init__(self, progress: Progress, options: EngineOptions, noise: Callable[[], bool]) -> None:
        self._progress, self._options, self._noise = progress, options, noise

    def cut(self, samples: int, workers: int) -> list[int]:
        return self._options.cut(samples, workers, self._noise())

    def plan(self, position: Position, batch: int, assignment: RankAssignment) -> StepPlan:
        progress = self._progress
        if not progress.config.in_tokens:
            return self.deal(position, position.span(batch, progress.drop_at), assignment)
        span, tokens = progress.data_info.tokens.take(position.offset, batch)
        plan = self.deal(position, span, assignment)
        local_tokens = sum(int(progress.data_info.tokens.counts(positions).sum()) for _, positions in plan.own)
        return replace(plan, tokens=(tokens, local_tokens))

    def deal(self, position: Position, span: range, assignment: RankAssignment) -> StepPlan:
        if assignment.replicas:
            return self._deal_to_replicas(position, span, assignment)
        if isinstance(self._options.micro, Tokens):
            return self._deal_by_length(position, span, assignment)
        pieces = consecutive(span.start, self.cut(len(span), assignment.size))
        return StepPlan(span, len(pieces), [(n, pieces[n]) for n in assignment.share(len(pieces), position)])

    def _deal_to_replicas(self, position: Position, span: range, assignment: RankAssignment) -> StepPlan:
        replicas, total, local, widths = assignment.replicas, 0, list[tuple[int, Positions]](), dict[int, int]()
        for replica, part in enumerate(assignment.parts(span)):
            plan = self.deal(position, part, RankAssignment()) if part else StepPlan(part, 0, [])
            total += plan.micro_batches
            if replica % assignment.size == assignment.rank:
                local += [(replica + replicas * number, positions) for number, positions in plan.own]
                widths |= {replica + replicas * number: width for number, width in plan.widths.items()}
        return StepPlan(span, total, local, widths=widths, replicas=replicas)

    def _deal_by_length(self, position: Position, span: range, assignment: RankAssignment) -> StepPlan:
        lengths = self._progress.data_info.tokens.lengths(span)
        groups = group_by_length(lengths, self._options.micro)
        min_groups = 0 if self._options.exact else min(len(span), max(assignment.size, 2 * self._noise()))
        while len(groups) < min_groups:  # so that no worker idles
            largest = max(range(len(groups)), key=lambda n: (len(groups[n]) > 1) * lengths[groups[n]].sum())
            half = len(groups[largest]) // 2
            groups[largest : largest + 1] = groups[largest][:half], groups[largest][half:]
        shapes = [(len(group), int(lengths[group[0]])) for group in groups]
        numbers = deal_by_cost(shapes, assignment, position.micro_batches)
        local: list[tuple[int, Positions]] = [(n, tuple((groups[n] + span.start).tolist())) for n in numbers]
        return StepPlan(span, len(groups), local, widths={n: shapes[n][1] for n in numbers})


class Source(Protocol):
    def plan(self, batch: int, assignment: RankAssignment) -> StepPlan | None:
        """The next step, or None if the data has ended."""

    def fetch(self, positions: Positions) -> Any: ...
    def commit(self) -> None: ...
    def close(self) -> None: ...
