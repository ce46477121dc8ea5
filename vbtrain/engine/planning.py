"""List a worker's passes in a step: its micro-batches, after any passes that count for nothing."""

from vbtrain.data.plan import StepPlan
from vbtrain.engine.batch_norm import require_one_pass
from vbtrain.engine.passes import FILLER
from vbtrain.engine.state import TrainingState
from vbtrain.schedule.order import Positions
from vbtrain.strategies.base import MicroBatch


def plan_passes(state: TrainingState, plan: StepPlan, workers: int, largest: int | None) -> list[MicroBatch]:
    """Return this worker's passes, none of them above `largest`. All of a sharded model's workers get as many."""
    weights = state.weights
    own = plan.split(largest)
    spare: Positions = ()
    fillers: list[Positions] = []
    if weights.shards_model:  # add filler passes, up to the busiest worker's number
        spare = plan.span[:2]  # two samples are the fewest that BatchNorm takes
        fillers = [spare] * (max(state.group.gather(len(own))) - len(own))
    if weights.buffer_trial:
        merges_by_rules = state.strategy.reduces_gradients and not plan.replicas  # replicas only average their buffers
        is_cut = plan.micro_batches > 1 or len(own) > 1
        fillers = weights.buffer_trial.plan(own, is_cut and merges_by_rules, spare) + fillers
    passes = [(FILLER, positions) for positions in fillers] + own
    if weights.batch_statistics:
        require_one_pass(state.options, plan, workers)
        weights.batch_statistics.plan(has_samples=bool(own), makes_pass=bool(passes))
    return passes
