"""A program written against the first release's library. It prints what no later release may change."""

import hashlib
import json

import torch
from torch.nn.functional import cross_entropy

import vbtrain

OPTIONS = {"micro": 4, "trace_end": "repeat", "stop": "150 samples", "rule": "adam", "reference_batch": 8}
OPTIONS |= {"schedule": "step", "warmup": 2, "milestones": ["60 samples"], "factor": 0.5, "clock": "samples"}
OPTIONS |= {"clip_norm": 100, "noise_scale": True, "seed": -3, "exact": True, "threads": 1}
OPTIONS |= {"precision": torch.float32, "shards": 1, "state_dtype": "bfloat16", "gradient_dtype": "32"}
OPTIONS |= {"parameter_dtype": "fp32", "keep_fp32": ("bias",), "no_overlap": ["0"], "group": None}

points = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
samples = [(point, int(point[0] > 0)) for point in points]
reports = []
for resumed in (False, True):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.Dropout(0.1), torch.nn.Linear(9, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    backend = vbtrain.AllReduce(overlap=False)
    with vbtrain.Engine(model, optimizer, [9, 2, 17], scheduler=scheduler, backend=backend, **OPTIONS) as engine:
        if resumed:
            engine.load("saved")
        for step in engine.steps(samples, shuffle=True, epoch_end="drop", collate=None, loaders=0, shared=False):
            for inputs, targets in step:
                total = cross_entropy(model(inputs), targets, reduction="sum")
                engine.backward(total, count=len(targets), metrics={"ones": targets.sum()})
            if engine.reduce():
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
            report = engine.update()
            facts = [step.number, step.batch_size, len(step), report.committed, engine.rank, engine.workers]
            reports.append({**report, "seconds": None, "facts": [*facts, engine.count_steps(samples)]})
            if engine.step == 6 and not resumed:
                break
        engine.save("saved", wait=False)
        with engine.consensus():
            weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())

print(json.dumps({"weights_sha256": hashlib.sha256(weights).hexdigest(), "reports": reports}))
