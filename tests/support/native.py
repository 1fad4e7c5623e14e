"""Watches the CPU's native launches, and gives them other thread pools."""

import functools

import numpy as np

import blobflow as bf
from blobflow.runtime.compile.rewrites.regions import Region
from blobflow.runtime.execute.native_step import NativeStep
from blobflow.runtime.native import thread_pool
from blobflow.runtime.native.launch import Launch
from support.nets import net

pool_of = functools.cache(lambda threads: thread_pool.KernelThreadPool(threads, work_per_thread=1))


def use_threads(monkeypatch, threads):
    """Has any amount of work shared among this many threads, in what is compiled from now on."""
    monkeypatch.setitem(thread_pool._pools, None, pool_of(threads))


class Launches:
    def __init__(self):
        self.computed = set()  # the types of the operators that launches have computed
        self.kernels = []  # of the last launch, the types that each of its entries computes
        self.declined = 0


def watch(monkeypatch):
    seen, run_step, run_launch, outcomes = Launches(), NativeStep.run, Launch.run, []

    def step(self, env, context):
        run_step(self, env, context)
        if outcomes[-1]:
            seen.computed.update(call.node.type for call in self._calls)
            entries = (sorted(set(nodes), key=lambda node: node.index) for _, nodes in self.launch._list.entries)
            seen.kernels = ["+".join(node.type for node in nodes) for nodes in entries]

    def launch(self, *arguments):
        results = run_launch(self, *arguments)
        outcomes[:] = [results is not None]
        seen.declined += results is None
        return results

    monkeypatch.setattr(Region, "is_worth_compiling", lambda region: True)
    monkeypatch.setattr(NativeStep, "run", step)
    monkeypatch.setattr(Launch, "run", launch)
    return seen


def normal(seed=0, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def run_in(ws, source, feeds, fetch):
    for name, value in feeds.items():
        ws.feed(name, value)
    return ws.run(source, fetch=fetch)


def results(ops, feeds, fetch=("y",), **options):
    with bf.Workspace(**options) as ws:
        return run_in(ws, net(*ops), feeds, fetch)


def assert_close(got, want, tolerance=1e-5):
    """An infinity or a NaN must be the same one in the same place."""
    for name in want:
        largest = np.abs(want[name][np.isfinite(want[name])]).max(initial=1)
        np.testing.assert_allclose(got[name], want[name], tolerance, tolerance * largest, strict=True, err_msg=name)
