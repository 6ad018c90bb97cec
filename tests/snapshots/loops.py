"""Hand-written loops of many kinds, none of which has code to save or resume.

Each calls `fault()` once in every step, before its update, and `finish` with what must come out.
FAULTS=raise:8,term:17 has those strike at these calls, counted as in an undisturbed run.
"""

from textwrap import dedent

from harness import TWO_RANKS

# So that one run can have several faults of the kinds that would end it.
_AGAIN = "{when: {cause: [user_error, preempted]}, try: [{restart: true, repeat: true}]}"
OPTIONS = f"--mend-set standby=false --mend-set 'rules.again={_AGAIN}'"

TIMED = {"SNAPSHOT_SECONDS": "0.1", "SLOW_UNTIL_SNAPSHOT": "1"}
# Its state is large enough to be copied in the background, also as two shards.
WIDE = "model = net(nn.Linear(8, 1800), nn.Linear(1800, 1800), nn.Linear(1800, 8))"
# Has each such copy begin late, and note its process in late-copies.txt.
LATE_COPIES = """
import os, threading, time
def pwrite(*args, real=os.pwrite):
    thread = threading.current_thread()
    if thread is not threading.main_thread() and not hasattr(thread, "is_late"):
        thread.is_late = True
        with open("late-copies.txt", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(0.2)
    return real(*args)
os.pwrite = pwrite
"""

HEAD = """
import collections, copy, glob, hashlib, itertools, json, math, os, random, signal, sys, time
import types
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
RANK = int(os.environ.get("RANK", 0))
calls = 0

def fault():
    global calls
    calls += 1
    if RANK == 0:
        with open("steps.txt", "a") as file:
            print(calls, file=file)
    for each in filter(None, os.environ.get("FAULTS", "").split(",")):
        kind, when, *victim = each.split(":")
        if (int(when), int(*victim)) == (calls, RANK) and not os.path.exists(f"struck-{each}"):
            open(f"struck-{each}", "w").close()
            if kind == "raise":
                raise KeyError("a passing fault")
            os.kill(os.getpid(), signal.SIGTERM if kind == "term" else signal.SIGKILL)
            time.sleep(0.5)
    time.sleep(float(os.environ.get("PAUSE", 0)))
    if "SLOW_UNTIL_SNAPSHOT" in os.environ:
        events = open(min(glob.glob("run*/events.jsonl"))).read()
        of_attempt = events.rpartition('"event": "attempt"')[2]
        time.sleep(0 if 'snapshot", "step"' in of_attempt else 0.5)

def finish(*models, **more):
    tensors = [t for m in models for t in (m.state_dict().values() if hasattr(m, "eval") else m)]
    tensors = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
    tensors = [getattr(t, "ds_tensor", t) for t in tensors]
    digest = hashlib.sha256(b"".join(t.double().numpy(force=True).tobytes() for t in tensors))
    with open(f"result-{RANK}.json", "w") as file:
        json.dump({"weights": digest.hexdigest(), **more}, file)

def leave_group():
    dist.barrier()
    time.sleep(0.3)  # gloo's thread aborts the process if it frees a tensor while Python exits
    dist.destroy_process_group()

def net(*more):
    return nn.Sequential(nn.Linear(4, 8), *more, nn.Dropout(0.2), nn.Linear(8, 1))

def error(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()

class Noisy(Dataset):
    def __len__(self):
        return len(ROWS)
    def __getitem__(self, index):
        return ROWS[index] + torch.randn(4) * random.random()

torch.manual_seed(0), random.seed(0), np.random.seed(0)
ROWS = torch.randn(40, 4)
"""

ALONE = {
    "a collator with a generator, and latent values on its weights": """
        class Collator:
            def __init__(self):
                self.rng = np.random.default_rng(0)
            def __call__(self, rows):
                return torch.stack(rows) * self.rng.random()
        model, loader = net(), DataLoader(ROWS, 4, shuffle=True, collate_fn=Collator())
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for epoch in range(4):
            for x in loader:
                loss = error(model, x)
                fault()
                loss.backward()
                for weight in model.parameters():
                    weight.data.copy_(getattr(weight, "latent", weight.data))
                optimizer.step(), optimizer.zero_grad()
                for weight in model.parameters():
                    weight.latent = weight.data.clone()
                    weight.data.round_(decimals=1)
        finish(model, [weight.latent for weight in model.parameters()])
    """,
    "dicts that gain weights and tuples as keys": """
        model, averages, totals, cache = net(), {}, {("first", 0): torch.ones(1)}, {}
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for epoch in range(4):
            for x in DataLoader(ROWS, 4, shuffle=True):
                loss = error(model, x)
                fault()
                loss.backward(), optimizer.step(), optimizer.zero_grad()
                for weight in model.parameters():
                    averages.setdefault(weight, weight.detach().clone()).lerp_(weight.detach(), 0.1)
            cache.setdefault((1, 2), iter([]).__next__).__name__
            totals.pop(("first", 0), None)
            totals["loss", epoch / 2] = totals["last"] = loss.detach()
        finish(model, averages.values(), totals=repr(totals))
    """,
    "a Hydra config that it changes": """
        from omegaconf import OmegaConf
        config = OmegaConf.create({"scale": 1.0, "best": {"loss": 9.0}, "same": "${scale}"})
        model = net()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for epoch in range(4):
            for x in DataLoader(ROWS, 4, shuffle=True):
                loss = error(model, x) * config.same
                fault()
                loss.backward(), optimizer.step(), optimizer.zero_grad()
            config.scale *= 0.9
            config.best.loss = min(config.best.loss, loss.item())
        finish(model, config=OmegaConf.to_yaml(config))
    """,
    "lists that a dict of results holds too": """
        model, losses, scores, records = net(), [], [], [{"epoch": -1} for _ in range(63)]
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        history, row = {"train": losses, "more": [{"scores": scores}]}, {}
        rows = [row]
        for epoch in range(4):
            records.append(record := {"epoch": epoch})
            for x in DataLoader(ROWS, 4, shuffle=True):
                loss = error(model, x)
                fault()
                loss.backward(), optimizer.step(), optimizer.zero_grad()
                losses.append(loss.item())
                row["last"] = loss.item()
                rows.append(row := {})
            scores.append(loss.item())
            record["score"] = loss.item()
        finish(model, history=history, records=records, rows=rows)
    """,
    "subclasses of containers, records in arrays, and spawned seeds": """
        class Ring(collections.deque):
            seen = 0
            def append(self, item):
                self.seen += 1
                super().append(item)
        class Scores(list):
            best = 9.0
        class Settings(dict):
            def __setattr__(self, name, value):
                self[name] = self.__dict__[name] = value
        model, ring, scores, settings = net(), Ring(maxlen=80), Scores(), Settings()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        table, objects = np.zeros(4, [("epoch", "i4"), ("two", "f8", 2)]), np.zeros(4, object)
        seeds, parent = np.random.SeedSequence(5), np.random.default_rng([1, 2])
        sobol, settings.sum = torch.quasirandom.SobolEngine(1), 0.0
        wrapped = collections.UserDict()
        for epoch in range(4):
            own = np.random.default_rng(seeds.spawn(1)[0])
            for x in DataLoader(ROWS, 4, shuffle=True):
                loss = error(model, x) * own.random()
                fault()
                loss.backward(), optimizer.step(), optimizer.zero_grad()
                scores.best = min(scores.best, loss.item())
            for _ in range(40):
                ring.append(parent.spawn(1)[0].random())
            scores.append(sobol.draw().item())
            settings.sum += loss.item()
            wrapped[epoch] = loss.item()
            table[epoch], objects[epoch] = (epoch, loss.item()), (epoch, [loss.item()])
        lists = repr([ring, ring.seen, scores, scores.best, settings, settings.sum, table, objects])
        finish(model, lists=lists, wrapped=repr(wrapped))
    """,
    "named tuples, packed arrays, slots and a nonlocal counter": """
        import array
        Transition = collections.namedtuple("Transition", "state loss")
        class Meter:
            __slots__ = ("total",)
        def main():
            model, meter, count = net(), Meter(), 0
            optimizer = torch.optim.Adam(model.parameters(), 0.05)
            memory, many, losses, meter.total = [], [], array.array("d"), 0.0
            def tick():
                nonlocal count
                count += 1
            for epoch in range(4):
                for x in DataLoader(ROWS, 4, shuffle=True):
                    loss = error(model, random.choice(memory).state if memory else x)
                    fault()
                    loss.backward(), optimizer.step(), optimizer.zero_grad(), tick()
                    losses.append(loss.item())
                    meter.total += loss.item()
                memory.append(Transition(x, loss.item()))
                many += [Transition(epoch, n) for n in range(70)]
            states = [each.state for each in many]
            finish(model, losses=list(losses), total=meter.total, count=count, states=states)
        main()
    """,
    "logs and predictions in DataFrames, and dates": """
        import datetime, pandas as pd
        model, data = net(), pd.DataFrame(ROWS.numpy()).assign(guess=0.0)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        log, joined, parts, days = pd.DataFrame(columns=["epoch", "loss"]), None, [], []
        day = printed = datetime.datetime(2026, 1, 1)
        for epoch in range(4):
            data = data.sample(frac=1)
            own = data[data.index != epoch]
            for x in torch.tensor(own[[0, 1, 2, 3]].to_numpy()).split(4):
                loss = error(model, x)
                fault()
                loss.backward(), optimizer.step(), optimizer.zero_grad()
                day += datetime.timedelta(hours=1)
                if calls % 10 == 3:
                    days.append({"since": day - printed, "day": day.date()})
                    printed = day + datetime.timedelta(0)
            log.loc[len(log)] = [epoch, loss.item()]
            data.loc[epoch, "guess"] = loss.item()
            parts.append(log.tail(1))
            days.append([own.index.to_numpy(object), own["guess"].to_numpy()])
            joined = pd.concat([joined, log.tail(1)])
        tables = [each.to_csv() for each in (log, joined, pd.concat(parts), data)]
        finish(model, tables=tables, days=repr(days))
    """,
    "records of its own class, which each epoch adds to": """
        import dataclasses, datetime, pandas as pd
        @dataclasses.dataclass
        class Result:
            file: str
            table: object
            rest: list
        Result.__module__ = __name__
        model, results, best = net(), [], None
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for epoch in range(4):
            if best:
                best.file += "+"
            parent = best.file if best else "none"
            if results:
                latest = results[-1]
                optimizer.param_groups[0]["lr"] = min(0.05, float(latest.rest[1]) / 9)
            for x in DataLoader(ROWS, 4, shuffle=True):
                loss = error(model, x)
                if calls % 10 == 2:
                    latest = Result(f"step-{calls}.pt", None, [])
                fault()
                loss.backward(), optimizer.step(), optimizer.zero_grad()
            rest = [datetime.date(2026, 1, epoch + 1), loss.detach(), {"parent": parent}]
            results.append(Result(f"{epoch}.pt", pd.DataFrame({"loss": [loss.item()]}), rest))
            best = Result(f"best-{epoch}.pt", None, [])
        finish(model, results=repr(results), others=repr([best, latest]))
    """,
    "variables that point to one of several models, masks and settings": """
        models, masks = [net(), net(), net()], [torch.rand(300, 4) for _ in range(3)]
        phases = [{"scale": 1.0}, {"scale": 0.5}, {"scale": 0.1}]
        optimizer = torch.optim.Adam(nn.ModuleList(models).parameters(), 0.05)
        model, mask, phase = models[0], masks[0], phases[0]
        rates = torch.optim.lr_scheduler
        stages = [rates.LinearLR(optimizer), rates.ExponentialLR(optimizer, 0.9)]
        scheduler = rates.SequentialLR(optimizer, stages, [20])  # it shares a stage's list of rates
        for step in range(40):
            loss = error(model, ROWS[:4] * mask[step]) * phase["scale"]
            fault()
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            scheduler.step()
            last = loss
            if step % 6 == 5:
                model, mask, phase = map(random.choice, (models, masks, phases))
        finish(*models, losses=[last.item(), loss.item()])
    """,
    "variables that come back to their first model and their first library object": """
        import re
        model, pattern = net(), re.compile("a")
        models, patterns = [model, net()], [pattern, re.compile("b")]
        optimizer = torch.optim.Adam(nn.ModuleList(models).parameters(), 0.05)
        for epoch in range(4):
            for n, x in enumerate(DataLoader(ROWS, 4, shuffle=True)):
                loss = error(model, x * len(pattern.findall("abb")))
                fault()
                loss.backward(), optimizer.step(), optimizer.zero_grad()
                if n in (1, 7):
                    model, pattern = models[n > 1], patterns[(n + epoch) % 3 > 0]
        finish(*models)
    """,
    "tasks that take turns, each with a cycle of its own, and an attribute that is deleted": """
        model, plan = net(), types.SimpleNamespace(warm_up=0.1)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        tasks = {n: itertools.cycle(DataLoader(ROWS * n, 3, shuffle=True)) for n in (1, 2, 3)}
        numbers = itertools.count(1)
        for epoch in range(4):
            for _ in range(10):
                loss = error(model, next(tasks[random.randint(1, 3)]) / next(numbers))
                fault()
                (loss * getattr(plan, "warm_up", 1)).backward()
                optimizer.step(), optimizer.zero_grad()
            vars(plan).pop("warm_up", None)
        finish(model)
    """,
    "a corpus that each epoch replaces, and a long log as text": """
        model, corpus, log = net(), "abcdefg" * 2**18, "-" * 2**17
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        splits, documents = {"train": corpus[1:], "raw": corpus.encode()}, corpus.split("d")[:300]
        for epoch in range(4):
            for x in DataLoader(ROWS, 4, shuffle=True):
                at = random.randrange(300)
                letters = corpus[at] + splits["train"][at] + documents[at]
                loss = error(model, x * (sum(letters.encode()) + splits["raw"][at]) / 900)
                fault()
                loss.backward(), optimizer.step(), optimizer.zero_grad()
                log += f"{loss.item()} "
            corpus = corpus[::-1].replace("abc"[epoch % 3], "z")
            splits["train"], splits["raw"] = corpus[2:], corpus[3:].encode()
            documents = [each[1:] + str(epoch) for each in documents]
        finish(model, log=log.strip("-"))
    """,
    "epochs, a shuffled loader, meters and the best model": """
        class Meter:
            def __init__(self):
                self.window, self.count = collections.deque(maxlen=3), 0
        class Logger:
            def __init__(self):
                self.meters = collections.defaultdict(Meter)
            def log_every(self, items):
                for item in items:
                    yield item
                    print(sum(m.window[-1] / m.count for m in self.meters.values()))
        def train_one_epoch(model, optimizer, loader, folder):
            logger = Logger()
            total = torch.zeros(())
            for index, (x,) in enumerate(logger.log_every(loader)):
                loss = error(model, x + np.random.randn() + random.random())
                total += loss.detach()
                fault()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                logger.meters["loss"].window.append(loss.item())
                logger.meters["loss"].count += 1
            return total.item(), list(logger.meters["loss"].window)
        def main():
            model = net(nn.BatchNorm1d(8))
            optimizer = torch.optim.AdamW(model.parameters(), 0.05)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            loader = DataLoader(TensorDataset(ROWS), 4, shuffle=True)
            best, best_model, history = np.inf, None, []
            for epoch in range(4):
                model.train()
                history.append(train_one_epoch(model, optimizer, loader, f"at-{os.getpid()}"))
                with torch.no_grad():
                    score = np.float64(error(model.eval(), ROWS))
                scheduler.step(score)
                if epoch == 0:
                    best, best_model = score, copy.deepcopy(model)
            finish(model, best_model, history=history, best=best)
        main()
    """,
    "a while loop at module level, with a prefetched batch and accumulation": """
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=5)
        def get_batch():
            return ROWS[torch.randint(40, (4,))]
        x, step, losses = get_batch(), 0, [0.0] * 300
        while True:
            for group in optimizer.param_groups:
                group["lr"] = 0.02 * 0.95**step
            for micro in range(2):
                loss = error(model, x)
                x = get_batch()
                scaler.scale(loss).backward()
            fault()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
            step += 1
            if step == 40:
                break
        finish(model, losses=losses, scale=scaler.get_scale())
    """,
    "a trainer's own class, which draws from a loader again when it ends": """
        class Trainer:
            def __init__(self):
                self.model = net()
                self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05)
                self.loader = DataLoader(ROWS, 6, shuffle=True)
                self.batches = iter(self.loader)
                self.random = np.random.default_rng(0)
                self.state = types.SimpleNamespace(step=0)
                self.average = {n: p.detach().clone() for n, p in self.model.named_parameters()}
            def batch(self):
                try:
                    return next(self.batches)
                except StopIteration:
                    self.batches = iter(self.loader)
                    return next(self.batches)
            def advance(self):
                loss = error(self.model, self.batch() * self.random.uniform())
                fault()
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
                for name, weight in self.model.named_parameters():
                    self.average[name] = 0.9 * self.average[name] + 0.1 * weight.detach()
            def run(self):
                while self.state.step < 40:
                    self.advance()
                    self.state.step += 1
        trainer = Trainer()
        trainer.run()
        finish(trainer.model, trainer.average.values())
    """,
    "an iterator of the job's own class, as LitGPT has": """
        class Cycle:
            def __init__(self, items):
                self.items, self.epoch, self.iterator = items, 0, None
            def __next__(self):
                while (item := self.iterator and next(self.iterator, None)) is None:
                    self.iterator = (x for x in self.items)
                    self.epoch += 1
                return item
        model = net()
        state = {"optimizer": torch.optim.Adam(model.parameters(), 0.05), "step": 0}
        batches = Cycle(DataLoader(ROWS, 6, shuffle=True))
        while state["step"] < 40:
            error(model, next(batches)).backward()
            fault()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            state["step"] += 1
            if state["step"] % 10 == 0:
                kept = model.state_dict()
        assert kept["0.weight"].data_ptr() == model[0].weight.data_ptr()
        finish(model, epoch=batches.epoch)
    """,
    "an endless generator over a shuffled loader": """
        def cycle(loader):
            while True:
                yield from loader
        model = net()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=41)
        for step, x in zip(range(40), cycle(DataLoader(ROWS, 6, shuffle=True))):
            loss = error(model, x)
            fault()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        finish(model)
    """,
    "no optimizer, a hidden state, and a list that is shuffled in place": """
        model = nn.GRU(4, 4)
        samples = [row.repeat(2, 1, 1) for row in torch.randn(100, 4)]
        samples = [(sample, number) for number, sample in enumerate(samples)]
        rate = 0.5
        def train():
            hidden = torch.zeros(1, 1, 4)
            random.shuffle(samples)
            for x, _ in samples[:10]:
                output, hidden = model(x, hidden.detach())
                model.zero_grad()
                fault()
                output.square().mean().backward()
                for p in model.parameters():
                    p.data.add_(p.grad, alpha=-rate)
        for epoch in range(1, 5):
            train()
            rate /= 2
        finish(model)
    """,
    "an embedding that each forward pass renormalises in place": """
        model = nn.Sequential(nn.Embedding(10, 4, max_norm=1), net())
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for step in range(40):
            loss = (model(torch.randint(10, (4,))) - 1).square().mean()
            loss.backward()
            fault()
            optimizer.step()
            optimizer.zero_grad()
        finish(model)
    """,
    "a GAN with spectral norm": """
        generator = nn.Linear(4, 4)
        critic = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1))
        for_critic = torch.optim.Adam(critic.parameters(), 0.05)
        for_generator = torch.optim.RMSprop(generator.parameters(), 0.05)
        for epoch in range(4):
            for real in ROWS[torch.randperm(40)].split(4):
                fake = generator(torch.randn(4, 4))
                critic.zero_grad()
                (critic(fake.detach()) - critic(real)).mean().backward()
                fault()
                for_critic.step()
                generator.zero_grad()
                (-critic(fake)).mean().backward()
                for_generator.step()
        finish(generator, critic)
    """,
    "folds, each with a model of its own": """
        scores, predictions = {}, np.zeros(2)
        for fold in range(2):
            model = net()
            optimizer = torch.optim.Adam(model.parameters(), 0.05)
            for epoch in range(2):
                for x in DataLoader(ROWS, 4, shuffle=True):
                    loss = error(model, x)
                    fault()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
            scores[f"fold {fold}"] = predictions[fold] = error(model, ROWS).item()
        finish(model, scores=scores, predictions=predictions.tolist())
    """,
    "layers that are unfrozen in a pass that a resume skips": """
        model = net()
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[-1].parameters(), 0.05)
        for epoch in range(8):
            if epoch == 1:
                model[0].requires_grad_(True)
                model[1].p = 0.4
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
            for x in ROWS.split(8):
                loss = error(model, x)
                fault()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        finish(model)
    """,
    "accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = net()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step)
        model, optimizer, loader, scheduler = accelerator.prepare(
            model, optimizer, DataLoader(ROWS, 2, shuffle=True), scheduler
        )
        for epoch in range(4):
            for x in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(error(model, x))
                    if accelerator.sync_gradients:
                        fault()
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
        finish(model)
    """,
    "accelerate, whose loader reads ahead and augments at random": """
        from accelerate import Accelerator
        model = net()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        loader = Accelerator(cpu=True).prepare(DataLoader(Noisy(), 4, shuffle=True))
        for epoch in range(4):
            for x in loader:
                error(model, x).backward()
                fault()
                optimizer.step()
                optimizer.zero_grad()
        finish(model)
    """,
    "a wrapper that reads ahead of loader workers and augments, as timm's does": """
        def read_ahead(loader):
            last = None
            for x in loader:
                x = x + random.random()
                if last is not None:
                    yield last
                last = x
            yield last
        model = net()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for epoch in range(4):
            for x in read_ahead(DataLoader(ROWS, 4, num_workers=1)):
                error(model, x * random.random()).backward()
                fault()
                optimizer.step()
                optimizer.zero_grad()
        finish(model)
    """,
    "a generator that holds its next batch": """
        def read_ahead():
            batch = {"x": ROWS[:4]}
            for start in itertools.cycle(range(4, 40, 4)):
                last, batch = batch, {"x": ROWS[start : start + 4] * 1}
                yield last
        model, batches = net(), read_ahead()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for step in range(40):
            error(model, next(batches)["x"]).backward()
            fault()
            optimizer.step()
            optimizer.zero_grad()
        finish(model)
    """,
    "persistent workers that augment at random": """
        model = net()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True)
        held_out = DataLoader(Noisy(), 20, num_workers=1, persistent_workers=True)
        scores = []
        for epoch in range(4):
            for x in loader:
                error(model, x).backward()
                fault()
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                scores += [error(model, x).item() for x in held_out]
        finish(model, scores=scores)
    """,
    "Fabric": """
        from lightning.fabric import Fabric
        fabric = Fabric(accelerator="cpu")
        model = net()
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 0.05))
        loader = fabric.setup_dataloaders(DataLoader(ROWS, 4, shuffle=True))
        for epoch in range(4):
            for x in loader:
                fabric.backward(error(model, x))
                fault()
                optimizer.step()
                optimizer.zero_grad()
        finish(model)
    """,
}

_RANKS = """
    dist.init_process_group("gloo")
    model = net({layers})
    {wrap}
    torch.manual_seed(1 + RANK)
    loader = DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS))
    losses, best = [], math.inf
    for epoch in range(4):
        loader.sampler.set_epoch(epoch)
        for x in loader:
            loss = error(model, x)
            fault()
            {update}
            losses.append(loss.item())
        if RANK == 0:
            best = min(best, losses[-1])
    finish(model.parameters(), losses=losses, best=best)
    leave_group()
"""
_OPTIMIZER = "optimizer = torch.optim.AdamW(model.parameters(), 0.05)"
_UPDATE = "loss.backward(), optimizer.step(), optimizer.zero_grad()"
ON_RANKS = {
    "ddp": _RANKS.format(
        layers="",
        wrap=f"model = nn.parallel.DistributedDataParallel(model); {_OPTIMIZER}",
        update=_UPDATE,
    ),
    "fsdp": _RANKS.format(
        layers="",
        wrap="from torch.distributed.fsdp import fully_shard; fully_shard(model,"
        f" mesh=dist.device_mesh.init_device_mesh('cpu', (2,))); {_OPTIMIZER}",
        update=_UPDATE,
    ),
    **{
        name: _RANKS.format(
            layers="nn.Linear(8, 8)",
            wrap="from torch.distributed import fsdp; model = fsdp.FullyShardedDataParallel(model,"
            f" device_id=torch.device('cpu'), use_orig_params={name != 'flat fsdp'},"
            f" auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear])); {_OPTIMIZER}",
            update=_UPDATE,
        )
        for name in ("flat fsdp", "flat fsdp with its own parameters")
    },
    **{
        f"zero-{stage}": _RANKS.format(
            layers="",
            wrap=f"import deepspeed; {_OPTIMIZER}; model, *_ = deepspeed.initialize(model=model,"
            " optimizer=optimizer, config={'train_micro_batch_size_per_gpu': 2,"
            f" 'zero_optimization': {{'stage': {stage}}}}})",
            update="model.backward(loss), model.step()",
        )
        for stage in (2, 3)
    },
    "zero-redundancy": _RANKS.format(
        layers="",
        wrap="model = nn.parallel.DistributedDataParallel(model); import torch.distributed.optim;"
        " optimizer = dist.optim.ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)",
        update=_UPDATE,
    ),
}


def script(body):
    return HEAD + dedent(body)


def steps_run(trial):
    return len((trial.dir / "steps.txt").read_text().split())


def struck(trial):
    return len(list(trial.dir.glob("struck-*")))


def undisturbed_ranks(trial):
    trial.run(f"{TWO_RANKS} train.py", launcher=["torchrun"])
    results = [trial.read(f"result-{rank}.json") for rank in (0, 1)]
    for name in ("result-0.json", "result-1.json", "steps.txt"):
        (trial.dir / name).unlink()
    return results
