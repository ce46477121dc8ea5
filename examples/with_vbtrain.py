import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import vbtrain

torch.manual_seed(0)
points = torch.randn(1024, 2)
dataset = TensorDataset(points, (points.prod(1) > 0).long())
model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

engine = vbtrain.Engine(model, optimizer, trace=64, stop="5 epochs")
for step in engine.steps(dataset, shuffle=False):
    for inputs, targets in step:
        engine.backward(cross_entropy(model(inputs), targets, reduction="sum"), count=len(targets))
    engine.update()

print(f"accuracy {(model(points).argmax(1) == dataset.tensors[1]).float().mean():.1%}")
