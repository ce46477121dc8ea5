"""Train with vbtrain's Trainer on two workers of Ray Train. Usage: python ray_train.py OUTPUT"""

import os
import sys

import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device

import vbtrain


def train(config):
    torch.manual_seed(0)
    points = torch.randn(1000, 2)
    dataset = torch.utils.data.TensorDataset(points, (points[:, 0] > 0).long())
    model = torch.nn.Linear(2, 2).to(get_device())  # no prepare_model: the engine sums the gradients
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    with vbtrain.Engine(model, optimizer, trace=[16] * 20 + [100] * 20, micro=8, exact=True) as engine:
        vbtrain.Trainer(
            engine, "cross-entropy", dataset, dataset, config["output"], checkpoint={"every": "10 steps"}
        ).fit()


def fit(output, storage_path=None):
    """After a worker's failure, Ray calls `train` again, which resumes from `output`."""
    TorchTrainer(
        train,
        train_loop_config={"output": output},
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=False),
        run_config=ray.train.RunConfig(storage_path=storage_path, failure_config=ray.train.FailureConfig(3)),
    ).fit()


if __name__ == "__main__":
    fit(sys.argv[1] if "://" in sys.argv[1] else os.path.abspath(sys.argv[1]))
