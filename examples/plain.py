import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
points = torch.randn(1024, 2)
dataset = TensorDataset(points, (points.prod(1) > 0).long())
model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for _ in range(5):
    for inputs, targets in DataLoader(dataset, batch_size=64):
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()

print(f"accuracy {(model(points).argmax(1) == dataset.tensors[1]).float().mean():.1%}")
