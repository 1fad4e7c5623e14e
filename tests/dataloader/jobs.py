"""Training jobs on `bf.DataLoader`. Run as `jobs.py FOLDER FRAMEWORK...`; each rank writes `RANK.json` there.

A run is the list of its batches, each as its records and the noise drawn for them. All runs share one process, to save
time, and a resumed one starts from other global generators than the unbroken one had at that point.
"""

import json
import os
import random
import sys
from pathlib import Path

import torch

import blobflow as bf

RECORDS, BATCH, EPOCHS = 24, 4, 3


class Records(torch.utils.data.Dataset):
    def __len__(self):
        return RECORDS

    def __getitem__(self, i):
        return {"i": i, "noise": random.random()}


class Model(torch.nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.seen, self.layers = seen, torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1))

    def forward(self, i, noise):
        self.seen.append([i.tolist(), noise.tolist()])
        return {"loss": self.layers(noise.float()[:, None]).square().mean()}


class Streamed(torch.utils.data.IterableDataset):
    """Has no length. Each rank takes its share of the epoch's shuffle."""

    def __iter__(self):
        order = torch.randperm(RECORDS).tolist()
        return map(Records().__getitem__, order[int(os.environ["RANK"]) :: 2])


def sampled(**keywords):
    return torch.utils.data.WeightedRandomSampler([1] * RECORDS, RECORDS, replacement=False, **keywords)


def lightning(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self, seen, make_loader):
            super().__init__()
            self.model, self.make_loader = Model(seen), make_loader

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return self.make_loader()

    def fit(make_loader, checkpoint=None, callbacks=()):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks), "default_root_dir": folder}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, **quiet, **saving)
        torch.manual_seed(bool(checkpoint))
        trainer.fit(Module(seen := [], make_loader), ckpt_path=checkpoint)
        return seen

    def runs_of(name, make_loader):
        steps = ModelCheckpoint(folder / name, "{step}", save_top_k=-1, every_n_train_steps=1)
        epochs = ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
        runs = {"0": fit(make_loader, callbacks=[steps, epochs])}
        for step, checkpoint in {"4": "step=4", "3": "step=3", "6": "epoch=1"}.items():
            runs[step] = fit(make_loader, folder / name / f"{checkpoint}.ckpt")
        return runs

    loaders = {
        "shuffle": lambda: bf.DataLoader(Records(), BATCH, shuffle=True, num_workers=1),
        "sampler": lambda: bf.DataLoader(Records(), BATCH, sampler=sampled(generator=torch.Generator().manual_seed(1))),
        "no length": lambda: bf.DataLoader(Streamed(), BATCH),
    }
    runs = {name: runs_of(name, make_loader) for name, make_loader in loaders.items()}
    larger = fit(lambda: bf.DataLoader(Records(), 3 * BATCH), folder / "shuffle" / "step=6.ckpt")
    assert [len(ids) for ids, _ in larger] == [3 * BATCH]
    return runs


def trainer(folder):
    import transformers

    class Plain(transformers.Trainer):
        def get_train_dataloader(self):
            return self.make_loader()

    class Exact(Plain):
        def get_resumed_dataloader(self, dataloader, num_batches):
            return dataloader.skip(num_batches)

    def runs_of(name, make_loader):
        def train(kind, step=None):
            saving = {"save_steps": 1} if step is None else {"save_strategy": "no"}
            arguments = transformers.TrainingArguments(
                folder / name, num_train_epochs=EPOCHS, use_cpu=True, report_to=[], disable_tqdm=True, **saving
            )
            trainer = kind(Model(seen := []), arguments, train_dataset=Records())
            trainer.make_loader = make_loader
            trainer.train(step and f"{folder}/{name}/checkpoint-{step}")
            return seen

        return {"0": train(Plain), "3": train(Plain, 3), "4 records only": train(Plain, 4), "4": train(Exact, 4)}

    distributed = torch.utils.data.DistributedSampler
    if "RANK" in os.environ:
        return {"ranks": runs_of("ranks", lambda: bf.DataLoader(Records(), BATCH, sampler=distributed(Records())))}
    return {
        "shuffle": runs_of("shuffle", lambda: bf.DataLoader(Records(), 2 * BATCH, shuffle=True, num_workers=1)),
        "sampler": runs_of("sampler", lambda: bf.DataLoader(Records(), 2 * BATCH, sampler=sampled())),
    }


def accelerate(folder):
    import accelerate

    def train(is_prepared, step=0):
        accelerate.utils.set_seed(0)
        accelerator, model = accelerate.Accelerator(cpu=True), Model(seen := [])
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        if is_prepared:  # accelerate builds a loader of PyTorch's around the data set and the sampler
            loader = accelerator.prepare(bf.DataLoader(Records(), BATCH, shuffle=True))
        else:
            loader = bf.DataLoader(Records(), BATCH, sampler=torch.utils.data.DistributedSampler(Records()))
            accelerator.register_for_checkpointing(loader)
        if step:
            accelerator.load_state(folder / f"{is_prepared}-{step}")
        first_epoch, skipped = divmod(step, len(loader))
        for epoch in range(first_epoch, EPOCHS):
            loader.set_epoch(epoch)
            skips = is_prepared and epoch == first_epoch
            for batch in accelerator.skip_first_batches(loader, skipped) if skips else loader:
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                if not step:
                    accelerator.save_state(folder / f"{is_prepared}-{len(seen)}")
        accelerator.wait_for_everyone()
        return seen

    own = {str(step): train(False, step) for step in (0, 3, 4)}
    prepared = {f"{step} records only" if step else "0": train(True, step) for step in (0, 3, 4)}
    return {"own": own, "prepared": prepared}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    runs = {name: globals()[name](folder / name) for name in sys.argv[2:]}
    (folder / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(runs))
