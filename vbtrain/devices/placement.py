"""This machine's accelerators, found without starting their runtimes, so that workers can still be forked."""

import functools
import multiprocessing

import torch

_DRIVER_SECONDS = 120


@functools.cache
def find_gpus() -> tuple[int, str | None]:
    """How many GPUs torch can use, and why not if it cannot use those that are installed."""
    listed = torch.cuda.device_count()  # from NVML, which also lists GPUs whose driver is too old for this torch
    problem = _driver_problem() if listed and not torch.cuda.is_initialized() else None
    return (0 if problem else listed), problem


def _driver_problem() -> str | None:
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
    return (receiver.recv_bytes().decode() or None) if receiver.poll() else "the driver does not answer"


def count_tpu_chips() -> int:
    """It looks at the PCI bus, and starts no runtime."""
    from torch_xla._internal import tpu

    return tpu.num_available_chips()


def sharing_note(workers: int, gpus: int) -> str:
    return f"{workers} workers share {gpus} GPU(s), so what they exchange goes through the host's memory, not NCCL."
