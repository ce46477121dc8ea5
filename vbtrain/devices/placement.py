"""Find this machine's accelerators without starting their runtimes, so that workers can still be forked."""

import functools
import multiprocessing

import torch

_DRIVER_SECONDS = 120


@functools.cache
def find_gpus() -> tuple[int, str | None]:
    """Return the number of GPUs that torch can use, and the reason if it cannot use the installed ones."""
    listed = torch.cuda.device_count()  # from NVML, which also lists GPUs whose driver is too old for this torch
    problem = _driver_problem() if listed and not torch.cuda.is_initialized() else None
    return (0 if problem else listed), problem


def _driver_problem() -> str | None:
    """Initialize CUDA in a child process, and return why that failed, or None if it worked."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def try_driver() -> None:
        try:
            torch.cuda.init()
            sender.send_bytes(b"")
        except Exception as error:
            sender.send_bytes(str(error).split(". ")[0].encode() or b"CUDA does not start")

    child = multiprocessing.get_context("fork").Process(target=try_driver)
    child.start()
    child.join(_DRIVER_SECONDS)
    child.kill()
    child.join(5)
    if not receiver.poll():
        return "the driver does not answer"
    return receiver.recv_bytes().decode() or None


def count_tpu_chips() -> int:
    """Count the TPU chips on the PCI bus, without starting the runtime."""
    from torch_xla._internal import tpu

    return tpu.num_available_chips()


def sharing_note(workers: int, gpus: int) -> str:
    """Return the message that tells the user that workers share GPUs."""
    return f"{workers} workers share {gpus} GPU(s), so what they exchange goes through the host's memory, not NCCL."
