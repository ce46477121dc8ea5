"""The programs that test_language.py runs on a GPU."""

import sys
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.lm.architectures import tiny_model
from tests.lm.in_process import job_of, set_up
from vbtrain.devices import device_for
from vbtrain.nested import map_tensors
from vbtrain.run.prepare_model import prepare_task
from vbtrain.tasks.lm import head as heads

DEVICE = torch.device("cuda", 0)


def own_loss(model, batch):
    inputs = {key: batch[key] for key in ("input_ids", "position_ids") if key in batch}
    logits = model(**inputs).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum"), 1


def passes_without_a_wait():
    folder = Path.cwd()
    heads.CHUNK_LOGITS = 257
    lora = ["model.lora.rank=2", "data.args.add_tokens=[<tool>]", "model.recompute=true"]
    variants = [("llama", {}, []), ("llama", {}, lora), ("llama", {}, [f"loss={__file__}:own_loss"])]
    variants.append(("mistral", {"sliding_window": 4}, []))
    for (name, changes, overrides), pack in product(variants, ("false", "true")):
        set_up(folder, tiny_model(name, **changes))
        job = job_of(folder, f"data.args.pack={pack}", *overrides)
        task = prepare_task(job.config, job.locations, device_for(DEVICE))
        on_host = task.train.get_batch(np.arange(len(task.train)), None)
        assert ("position_ids" in on_host) == (pack == "true")
        batch = map_tensors(on_host, lambda each: each.to(DEVICE))
        torch.cuda.set_sync_debug_mode("error")  # as before a graph is captured
        total = task.loss(task.model, batch)[0]
        total.backward()
        torch.cuda.set_sync_debug_mode(0)
        reference = tiny_model(name, **changes, use_cache=False)
        expected = own_loss(reference, on_host)[0]
        if overrides is lora:  # the added token takes a small part of the probability
            assert_close(total.cpu(), expected, rtol=2e-3, atol=0)
            continue
        expected.backward()
        assert_close(total.cpu(), expected)
        gradients = ([each.grad.cpu() for each in model.parameters()] for model in (task.model, reference))
        assert_close(*gradients, rtol=1e-3, atol=1e-3)


class Operations(TorchDispatchMode):
    """Counts by name the operations that write a new tensor of this shape, and keeps the sizes of matrix products."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.whole = Counter()
        self.products = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():  # the stand-in cannot place what autograd's own kernels make
            result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if name == "mm":
            self.products.append((*args[0].shape, args[1].shape[1]))
        if getattr(result, "shape", None) == self.shape and not function.is_view:
            self.whole[name] += 1
        return result


def head_in_large_chunks():
    tokens, width, vocabulary = 4096, 8, 2000
    heads.CHUNK_LOGITS = 16 * vocabulary  # a CPU would take 16 tokens at a time
    torch.manual_seed(0)
    head = nn.Linear(width, vocabulary, bias=False).to(DEVICE)
    hidden = torch.randn(1, tokens, width).to(DEVICE).requires_grad_()
    targets = torch.randint(vocabulary, (1, tokens)).to(DEVICE)
    targets[:, :100] = -100
    expected = nn.functional.cross_entropy(head(hidden[0]), targets[0], reduction="sum")
    wanted = [expected, *torch.autograd.grad(expected, [hidden, head.weight])]
    for rows in (2048, tokens):  # first as any head is called, and then as a plain one
        with Operations(head.weight.shape) as operations:
            with torch.autocast("cuda", torch.bfloat16):
                total = heads.token_losses(head, hidden, targets, vocabulary, training=True)[0].sum()
            found = [total, *torch.autograd.grad(total, [hidden, head.weight])]
        assert operations.products and all(rows in sizes for sizes in operations.products)
        assert all((a - b).norm() < 0.01 * b.norm() for a, b in zip(found, wanted, strict=True))
        heads.add_column_losses(head)
    # The weight is cast once. Its gradient is allocated once, and cast once.
    assert operations.whole == {"_to_copy": 2, "new_empty": 1}, operations.whole


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("as transformers")
