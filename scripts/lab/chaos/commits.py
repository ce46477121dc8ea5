"""A callback for the trial of elastic nodes. Files in the working folder record its steps, and order its death."""

import os
import signal
from functools import partial

import vbtrain
from vbtrain.comm import transfer
from vbtrain.trainer import handover


class RecordCommits(vbtrain.Callback):
    """Lists the steps that this worker's process commits, and dies in a handover if a file orders that."""

    def on_log(self, trainer: vbtrain.Trainer, row: dict) -> None:
        if row["kind"] == "train":
            with open(f"commits-{os.getppid()}-{os.getpid()}", "a") as file:
                file.write(f"{row['step']}\n")
        if os.path.exists(f"die-in-handover-{os.getppid()}"):
            _die_in_handover()


def _die_in_handover() -> None:
    """The next time that this worker sends or receives a state, its node dies after the first tensor."""

    def die() -> None:
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    handover.send_state = partial(transfer.send_state, pulse=die)
    handover.receive_state = partial(transfer.receive_state, pulse=die)
