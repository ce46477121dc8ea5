"""Saves the last committed step from one survivor, where no launcher of vbtrain's will give it a new group."""

import logging
from contextlib import ExitStack, suppress

from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import FROM_ANY_RANK, InputError, TrainingError
from vbtrain.trainer.claim import Claim, claim_folder
from vbtrain.trainer.handover import HeldState, choose_source, save_held
from vbtrain.trainer.lease import LeaseRequest

log = logging.getLogger(__name__)


def save_alone(claim: Claim, held: HeldState) -> None:
    """Save `held` if it is a whole copy. Every survivor tries, and the first to take the lease writes."""
    source = choose_source([held.offer()])
    path = claim.folder.current_path
    if source is None or path is None:
        return
    alone = WorkerGroup()
    request = LeaseRequest(predecessors=[claim.holder], reclaims=True, is_patient=False)
    with suppress(InputError, TrainingError), ExitStack() as cleanup:  # the loss of the worker is the error to report
        own = claim_folder(path, alone, resume=True, restarted=True, request=request, held_step=source.step)
        cleanup.callback(own.folder.release)
        if own.newest_step < source.step:
            save_held(alone, source, held, own.folder)
            log.info(f"Step {source.step:,} is saved.", extra=FROM_ANY_RANK)
