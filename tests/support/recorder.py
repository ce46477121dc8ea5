"""CUDA graphs on the CPU: a replay repeats the recorded operations on the same tensors, and runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vbtrain.devices.base import Device


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch._C._AutoDispatchBelowADInplaceOrView():
            for function, args, kwargs, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                    if old is not None and old is not new:
                        old.copy_(new)


class RecordedGraphs:
    captures = replays = 0

    def warm_up(self, work):
        with Recording():
            work()

    def capture(self, work):
        with Recording() as recording:
            result = work()
        self.captures += 1

        def replay():
            self.replays += 1
            recording.replay()

        return result, replay

    def free(self):
        pass


class RecordingDevice(Device):
    peak_flops = 1e6

    def __init__(self, torch_device):
        super().__init__(torch_device)
        self.graphs = RecordedGraphs()
