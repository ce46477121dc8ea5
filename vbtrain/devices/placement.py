"""Find this machine's accelerators without starting their runtimes, so that workers can still be forked."""

import functools
import multiprocessing

import torch

_DRIVER_SECONDS = 120


@functools.cache
def find_gpus() -> tuple[int, str | None]:
    """Return the number of GPUs that torch can use, and the reason if it cannot use the installed ones.

    A child process asks. Even counting starts the driver, on a MIG slice or if NVML fails, and no process that is
    forked after that can use CUDA.
    """
    if torch.cuda.is_initialized():
        return torch.cuda.device_count(), None
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send_bytes(_try_driver().encode()))
    child.start()
    child.join(_DRIVER_SECONDS)
    child.kill()
    child.join(5)
    answer = receiver.recv_bytes().decode() if receiver.poll() else "the driver does not answer"
    return (int(answer), None) if answer.isdecimal() else (0, answer)


def _try_driver() -> str:
    """Start CUDA, and return the number of GPUs as text, or else why it does not start."""
    try:
        listed = torch.cuda.device_count()  # NVML also lists GPUs whose driver is too old for this torch
        if listed and not torch.cuda._is_in_bad_fork():  # as after `is_available()` in a script that calls `launch`
            torch.cuda.init()
    except Exception as error:
        return str(error).split(". ")[0] or "CUDA does not start"
    return str(listed)


def count_tpu_chips() -> int:
    """Count the TPU chips on the PCI bus, without starting the runtime."""
    from torch_xla._internal import tpu

    return tpu.num_available_chips()


def sharing_note(workers: int, gpus: int) -> str:
    """Return the message that tells the user that workers share GPUs."""
    return f"{workers} workers share {gpus} GPU(s), so what they exchange goes through the host's memory, not NCCL."
