"""Chooses the size of micro-batches under `micro: auto`: as large as fits the memory, or smaller if that is faster."""

import bisect
import logging
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import torch

from vbtrain.devices.base import is_out_of_memory
from vbtrain.devices.free_memory import free_memory
from vbtrain.membership.swarm.membership import SwarmMembership
from vbtrain.options.micro import DEFAULT_MICRO, MicroChoice
from vbtrain.sizes import Tokens, parse_size, plain_size
from vbtrain.tasks.losses import is_known_to_add_up
from vbtrain.trainer.callback import RunState
from vbtrain.trainer.preflight.additivity import TRIAL_SAMPLES, Outcome, check_additivity
from vbtrain.trainer.preflight.cutting import STREAM_EXAMPLES
from vbtrain.trainer.preflight.memory_trials import Measurement, largest_sample, measure
from vbtrain.trainer.preflight.planned import PlannedRun
from vbtrain.trainer.preflight.trials import CopiedItems

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)

# The part of the free memory that a pass may be predicted to take. The rest is for kernels' workspaces, fragmentation
# and copies for checkpoints. A GPU can take more risk, since running out there is an exception and can be retried.
_USABLE_ON_CPU = 0.5
_USABLE_ON_GPU = 0.8
_COPIES_STILL_TO_COME = 3  # of the trained parameters: the gradient sums, and two moments in the optimizer
_LEAST_USABLE = 0.1
# On one CPU thread, passes that held 300 MB were 20% (a transformer) to 80% (a CNN) slower than those of 20 to 75 MB.
# The choice is made by sizes and not by timing, so that a run repeats itself.
_FAST_BYTES = 128 << 20
_FAST_BYTES_PER_THREAD = 64 << 20
_MOST_TOKENS = 16_384  # more would hardly be faster, and would allow more padding


def resolve_micro(trainer: "Trainer", run: PlannedRun, run_state: RunState) -> None:
    """Under `micro: auto`, choose the size for all workers, and record it. All workers call this."""
    engine = trainer.engine
    if not engine.options.micro_is_auto:
        return
    group = engine.state.group
    accelerator = group.accelerators[group.rank]
    sharers = group.accelerators.count(accelerator) if accelerator else len(group.local)
    in_swarm = isinstance(run.backend.membership, SwarmMembership)
    if run.trials.examples is None and not (in_swarm or engine.options.micro_choice or run.schedule.is_given):
        run = _with_first_items(trainer, run)
    group.barrier()  # every worker must have taken the memory for its model
    free = min(group.gather(free_memory(run.trials.device.torch_device, sharers)))
    choice = choose_micro(run, free) if engine.rank == 0 or run.trials.sharded else None
    choice = MicroChoice(**group.gather(choice and asdict(choice))[0])
    if in_swarm:
        # Peers that have not met yet must plan alike, so each cuts the usual micro-batches further if it has to.
        if isinstance(choice.size, int) and choice.size < engine.options.micro:
            engine.largest_micro_batch = choice.size
            log.info(f"To fit its memory, this peer takes at most {choice.size} samples in a pass.")
        choice = engine.options.micro_choice or MicroChoice(DEFAULT_MICRO, DEFAULT_MICRO, "default")
    recorded = ["auto", plain_size(engine.options.micro)]
    engine.state.adopt_micro(choice)
    for config in (trainer.options.config, run_state.config):
        batch = (config or {}).get("batch")
        if isinstance(batch, dict) and batch.get("micro") in recorded:
            batch["micro"] = choice.size


def _with_first_items(trainer: "Trainer", run: PlannedRun) -> PlannedRun:
    """Return the run with examples from its stream's next step, which stay in the stream."""
    options = run.options
    if run.trials.sharded and not options.shared:  # other samples might lead to other passes
        return run
    first_batch = run.lengths.timeline and run.lengths.timeline.size(run.steps_done)
    source = trainer.engine.sources.stream(trainer.train, options.collate, options.loaders, bool(options.shared))
    with closing(source):
        items = source.peek(min(first_batch or 2, STREAM_EXAMPLES))
    return replace(run, trials=replace(run.trials, examples=CopiedItems(items) or None))


def choose_micro(run: PlannedRun, free: int) -> MicroChoice:
    """Return the choice for workers that each have `free` bytes. An earlier choice of the run is kept if it can be."""
    trials = run.trials
    if trials.options.batch_norm == "batch":
        share = max(math.ceil(_largest_batch(run) / run.workers), 2)
        return MicroChoice(share, share, "batch norm")
    earlier = trials.options.micro_choice
    fallback = earlier or MicroChoice(DEFAULT_MICRO, DEFAULT_MICRO, "default")
    if trials.examples is None or run.requirements.xla or (earlier and earlier.reason == "earlier version"):
        return fallback  # on XLA, each trial pass would be compiled
    budget = _budget(run, free)
    try:
        measured = measure(trials, largest_sample(trials, trials.examples), budget)
    except Exception as error:  # the loss may need what a callback sets up, and a real error recurs in the first step
        return MicroChoice(1, 1, "memory") if is_out_of_memory(error) else fallback
    copies = 2 + 4 * run.options.loaders if trials.device.torch_device.type == "cpu" else 2  # of a batch

    def memory(samples: int) -> float:
        return measured.memory(samples, copies)

    wanted = max(_largest_batch(run), DEFAULT_MICRO)
    if earlier and not (earlier.reason == "fits" and wanted > parse_size(earlier.size)):
        size = parse_size(earlier.size)
        samples = size // (measured.sample.tokens or 1) if isinstance(size, Tokens) else size
        if samples <= 1 or memory(min(samples, math.ceil(wanted / run.workers))) <= free:
            return earlier
        log.warning(f"Micro-batches of {size} no longer fit the memory, so they get smaller. The result may differ.")
    size = _most_within(memory, budget, wanted)
    choice = MicroChoice(size, size, "fits" if size == wanted else "memory")
    choice = _faster(run, measured, size) or choice
    return replace(choice, evaluation=_evaluation_size(run, measured, choice, budget))


def _budget(run: PlannedRun, free: int) -> float:
    """Return the bytes that a pass may be predicted to take."""
    trials = run.trials
    trained = sum(4 * parameter.numel() for parameter in trials.model.parameters() if parameter.requires_grad)
    shards = run.workers if run.requirements.model_shards == "all" else run.requirements.model_shards
    has_leeway = trials.device.torch_device.type == "cuda" and not run.options.graphs
    usable = _USABLE_ON_GPU if has_leeway else _USABLE_ON_CPU
    return max(usable * (free - _COPIES_STILL_TO_COME * trained / int(shards)), _LEAST_USABLE * free)


def _largest_batch(run: PlannedRun) -> int:
    """Return the run's largest batch in samples. One in tokens may hold twice as many as it does on average."""
    largest = run.schedule.largest_batch(run.lengths)
    return math.ceil(2 * largest / run.data_info.tokens.mean) if run.schedule.in_tokens else int(largest)


def _most_within(memory: Callable[[int], float], budget: float, wanted: int) -> int:
    """Return `wanted` if so many samples fit the budget, or else the most that do, and at least 1.

    That number is rounded down to two binary digits, so that small changes in the free memory seldom change it.
    """
    if memory(wanted) <= budget:
        return wanted
    most = max(1, bisect.bisect_right(range(1, wanted), budget, key=memory))
    dropped_bits = max(0, most.bit_length() - 2)
    return most >> dropped_bits << dropped_bits


def _faster(run: PlannedRun, measured: Measurement, fitting: int) -> MicroChoice | None:
    """Return a choice that is faster than passes of `fitting` samples, if there is one and it has the same result."""
    trials = run.trials
    if measured.depends_on_cut or run.requirements.noise or isinstance(run.backend.membership, SwarmMembership):
        return None
    size = fitting
    if trials.device.torch_device.type == "cpu" and not trials.sharded:  # each pass of shards costs collectives
        # Each pass also reads all weights and adds up a whole gradient, so the activations must outweigh those.
        weights = sum(parameter.nbytes for parameter in trials.model.parameters())
        fast = max(_FAST_BYTES, _FAST_BYTES_PER_THREAD * torch.get_num_threads(), 4 * weights)
        size = _most_within(measured.footprint.peak, fast, fitting)
    is_known = is_known_to_add_up(trials.loss, trials.model)
    if is_known:
        longest = measured.sample.tokens
        if longest and trials.options.shapes == "any" and (run.val is None or hasattr(run.val, "lengths")):
            tokens = plain_size(Tokens(max(longest, min(size * longest, _MOST_TOKENS))))  # grouping saves padding
            return MicroChoice(tokens, tokens, "speed")
    if size >= min(fitting, math.ceil(_largest_batch(run) / run.workers)):
        return None
    trial_samples = min(TRIAL_SAMPLES, max(2, size - size % 2))  # as in the test that a cut batch must pass
    adds_up = is_known or check_additivity(trials, trial_samples) is Outcome.ADDS_UP
    return MicroChoice(size, size, "speed") if adds_up else None


def _evaluation_size(run: PlannedRun, measured: Measurement, choice: MicroChoice, budget: float) -> int | str:
    """Return the size of an evaluation's passes. It is smaller than in training if much larger samples need that."""
    if run.val is None or not isinstance(choice.size, int):
        return choice.size
    try:
        sample = largest_sample(run.trials, run.val)
        if sample.size <= 1.5 * measured.sample.size:
            return choice.size
        return _most_within(measure(run.trials, sample, budget, training=False).memory, budget, choice.size)
    except Exception:  # the check of the validation data reports it
        return min(choice.size, DEFAULT_MICRO)
