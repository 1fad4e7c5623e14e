"""Trains a classifier with PyTorch's DistributedDataParallel. Started again, it goes on from its checkpoint.

    torchrun --nproc-per-node 2 examples/data_parallel.py TRAIN VALIDATION CHECKPOINT

Both data sets have the fields `image`, of 8x8 pixels from 0 to 16, and `label`.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import blobflow as bf

EPOCHS, SAVE_EVERY = 3, 4


def main(train_path, validation_path, checkpoint):
    dist.init_process_group("gloo")
    options = {"batch_size": 32, "shard": "auto", "on_error": "skip", "output": "torch"}
    train = bf.stream(train_path, shuffle=True, **options)
    validation = bf.stream(validation_path, last_batch="pad", **options)

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": layers, "optimizer": optimizer, "data": train}

    first_epoch = step = 0
    if checkpoint.exists():  # rank 0 wrote it, and the stream's state in it serves every rank
        saved = torch.load(checkpoint)
        first_epoch, step = saved["epoch"], saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    def save(epoch):
        if dist.get_rank() == 0:
            partial = checkpoint.with_name(f"{checkpoint.name}.partial")
            torch.save({"epoch": epoch, "step": step} | {name: p.state_dict() for name, p in parts.items()}, partial)
            partial.replace(checkpoint)

    for epoch in range(first_epoch, EPOCHS):
        train.set_epoch(epoch)  # in the epoch that was resumed, this keeps the position
        for batch in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"] / 16), batch["label"]).backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                save(epoch)
        right, seen = count_right(model, validation)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {right} of {seen} right", flush=True)
    save(EPOCHS)

    for record in train.skipped + validation.skipped:
        print(f"rank {dist.get_rank()} skipped {record}: {record.reason}", flush=True)
    dist.destroy_process_group()


@torch.no_grad()
def count_right(model, validation):
    """Over all the ranks. `_valid` leaves out the padding, so each record counts once."""
    counts = torch.zeros(2, dtype=torch.int64)
    for batch in validation:
        right = model(batch["image"] / 16).argmax(1) == batch["label"]
        counts += torch.stack([right[batch["_valid"]].sum(), batch["_valid"].sum()])
    dist.all_reduce(counts)
    return counts.tolist()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
