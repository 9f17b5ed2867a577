"""PyTorch as its tutorials write it: a torchvision data set, transforms and a DataLoader."""

import time

import torch
from peer import flags, record_epoch, widths
from torch import nn
from torch.utils.data import DataLoader
from torch_models import dense
from torch_speed import set_up, with_autocast
from torchvision import datasets, transforms

args = flags(__doc__).parse_args()
set_up(args)
transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.5,), (0.5,))])
train_set = datasets.MNIST(args.data_dir, train=True, transform=transform)
test_set = datasets.MNIST(args.data_dir, train=False, transform=transform)
model = nn.Sequential(nn.Flatten(), dense(widths(args))).to(args.device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
loss_of = with_autocast(args, lambda images, labels: criterion(model(images), labels))

for _ in range(args.epochs):
    start = time.perf_counter()
    for images, labels in DataLoader(train_set, args.batch_size, shuffle=True):
        optimizer.zero_grad()
        loss = loss_of(images.to(args.device), labels.to(args.device))
        loss.backward()
        optimizer.step()
    loss.item()  # waits for a GPU
    seconds = time.perf_counter() - start

    correct = 0
    with torch.no_grad():
        for images, labels in DataLoader(test_set, 1000):
            correct += (model(images.to(args.device)).argmax(1).cpu() == labels).sum().item()
    record_epoch(args, seconds, correct / len(test_set))
