"""Data loaders: whether they ever yield a batch, and how many workers they start."""

from __future__ import annotations

from typing import Any

from ... import patch_table as table
from ...context import Probe
from ...hooks import Call
from ...protocol import EmptyPass, LoaderWorkers
from .position import DataPosition

MOST_REPORTS = 100


class Loaders:
    """Hooks DataLoader, and caps its workers if a remedy asks for that."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.position = DataPosition(probe)
        self.batch_sizes: set[int] = set()
        self.workers = 0
        self.batches = 0
        self.passes = 0
        self.open_pass: tuple[int, Any] | None = None  # a pass that has not yielded yet
        wrap = probe.patcher.wrap
        wrap(table.NEW_LOADER, self.limit_workers, self.made)
        wrap(table.START_PASS, before=self.starting)
        wrap(table.NEXT_BATCH, after=self.yielded)
        probe.events.batch_loaded.listen(self.position.note)
        probe.events.describe.listen(self.describe)
        probe.events.activity.listen(lambda facts: facts.update(batches=self.batches))
        probe.events.exit.listen(self.close_pass)

    def limit_workers(self, call: Call) -> None:
        most = self.probe.orders.loader_workers
        asked = call.get("num_workers", 0)
        if most is None or asked <= most:
            return
        self.probe.changed("DataLoader num_workers", asked, most)
        call.set("num_workers", most)
        if most == 0:  # DataLoader refuses these without workers
            call.set("timeout", 0)
            for name in ("prefetch_factor", "persistent_workers", "multiprocessing_context"):
                call.set(name, False if name == "persistent_workers" else None)

    def made(self, call: Call, _: None) -> None:
        loader = call.args[0]
        sampler = loader.batch_sampler
        size = loader.batch_size or getattr(sampler, "batch_size", None)
        size = size or getattr(sampler, "micro_batch_size", None)  # as Megatron calls it
        if isinstance(size, int):
            self.batch_sizes.add(size)
        if loader.num_workers > self.workers:
            self.workers = loader.num_workers
            self.probe.link.send(LoaderWorkers(self.workers))

    def starting(self, call: Call) -> None:
        if not self.probe.updates:
            self.close_pass()
            loader = call.args[0]
            self.open_pass = (id(loader), loader.batch_size if loader.drop_last else None)

    def yielded(self, call: Call, batch: Any) -> None:
        self.batches += 1
        self.open_pass = None
        self.probe.events.batch_loaded.fire(call.args[0], batch)

    def close_pass(self) -> None:
        if self.open_pass and not self.probe.updates and self.passes < MOST_REPORTS:
            self.passes += 1
            loader, full_batch = self.open_pass
            self.probe.link.send(EmptyPass(loader, full_batch, self.batches))
        self.open_pass = None

    def describe(self, setup: dict[str, Any]) -> None:
        setup.update(batch_sizes=tuple(sorted(self.batch_sizes)), loader_workers=self.workers)
