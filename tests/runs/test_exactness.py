"""A resumed job ends with the undisturbed run's bits, or says what differs, or stops."""

import pytest

from harness import KILL_ON_18, NEWEST_BY_ITSELF, ONE_PROCESS, WAIT_FOR_STANDBY, script

pytestmark = pytest.mark.trains

KILL_AFTER_SAVE = 'torch.save(state(), out / f"ckpt_{step}.pt")\nif step == 15 and once(): die()'
DROPOUT = "model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1))"
STEP_AND_SCHEDULE = "optimizer.zero_grad(); loss.backward(); optimizer.step(); schedule.step()"
RESTART_ON_ERRORS = "--mend-set 'rules.again={when: {cause: user_error}, try: [{restart: true}]}'"

# An epoch has five steps. Tests fill in the parts in capitals.
EPOCHS = """
    data = torch.utils.data.TensorDataset(torch.randn(20, 8))
    loader = torch.utils.data.DataLoader(data, 4, shuffle=SHUFFLE)
    for epoch in range(FIRST, 6):
        for (x,) in loader:
            step += 1
            if step == 18 and once(): die()
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
            optimizer.step()
            if step == INSIDE: torch.save(state() | {"epoch": epoch}, out / "last.pt")
        torch.save(state() | {"epoch": epoch}, out / "last.pt")
    args.steps = 0
"""


def epochs(first="step // 5", shuffle=False, inside=0):
    text = EPOCHS.replace("FIRST", first).replace("SHUFFLE", str(shuffle))
    return text.replace("INSIDE", str(inside))


def disturbed(trial, code=0, flags="", **parts):
    trial.script(**parts)
    summary = trial.run(f"exec {flags} python train.py", code)
    assert trial.has("fault"), "the fault did not fire"
    return summary


def is_as_undisturbed(trial):
    return trial.result["weights"] == trial.undisturbed().result["weights"]


def assert_told(trial, summary, *words):
    last = summary["attempts"][-1]
    assert (last["exact"], last["resume"]) in ((False, None), (False, "weights-only"))
    assert all(word in last["difference"] for word in words), last["difference"]
    assert last["difference"] in summary["warnings"] and "(full)" not in trial.stderr


@pytest.mark.long
def test_a_resume_that_repeats_its_trail_is_exact(trial):
    summary = disturbed(trial, before=KILL_ON_18)
    assert [attempt["exact"] for attempt in summary["attempts"]] == [None, True]
    assert is_as_undisturbed(trial) and not summary["warnings"]
    assert "Confirmed: resumed at step 15 (full), and repeats" in trial.stderr


@pytest.mark.long
def test_with_no_step_after_the_save_it_is_not_called_exact(trial):
    summary = disturbed(trial, save=KILL_AFTER_SAVE)
    assert (summary["attempts"][1]["exact"], summary["attempts"][1]["resume"]) == (None, "full")
    assert is_as_undisturbed(trial) and not summary["warnings"]


@pytest.mark.parametrize("fault", [{"before": KILL_ON_18}, {"save": KILL_AFTER_SAVE}])
@pytest.mark.long
def test_other_dropout_is_told_with_or_without_a_trail(trial, fault):
    assert_told(trial, disturbed(trial, model=DROPOUT, **fault), "random numbers")
    assert not is_as_undisturbed(trial)
    assert "Not exact" in trial.command("report run").stdout


def test_another_shuffle_is_told(trial):
    summary = disturbed(trial, setup=epochs(shuffle=True))
    assert_told(trial, summary, "other samples")


@pytest.mark.long
def test_a_loader_that_only_draws_its_base_seed_is_exact(trial):
    summary = disturbed(trial, setup=epochs())
    assert summary["attempts"][1]["exact"] and is_as_undisturbed(trial)


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (epochs("step // 5 + (step > 0)", inside=17), "passes over steps"),
        (epochs("0"), "started again"),
    ],
    ids=["the rest of an epoch", "all epochs again, with the same samples"],
)
@pytest.mark.long
def test_a_loop_that_is_elsewhere_is_stopped_before_it_saves(trial, loop, words):
    import torch

    summary = disturbed(trial, 93, setup=loop)
    assert words in summary["explanation"] and "--mend-resume" in summary["explanation"]
    assert torch.load(trial.dir / "out/last.pt")["step"] in (15, 17)
    assert "Confirmed" not in trial.stderr


@pytest.mark.long
def test_a_loop_that_counts_what_is_left_is_exact(trial):
    loop = epochs().replace("range(step // 5, 6)", "range(6 - step // 5)")
    summary = disturbed(trial, setup=loop.replace(' | {"epoch": epoch}', ""))
    assert summary["attempts"][1]["exact"] and is_as_undisturbed(trial)


SCHEDULES = {
    "not saved, and flat for now": ("MultiStepLR(optimizer, [22])", 93),
    "not saved, with a milestone far ahead": ("MultiStepLR(optimizer, [50_000])", 93),
    "not saved, and warming up": ("LambdaLR(optimizer, lambda s: min(1, (s + 1) / 25))", 93),
    "with no state to lose": ("ExponentialLR(optimizer, 0.9)", 0),
    "told its step": ("MultiStepLR(optimizer, [22], last_epoch=step - 1)", 0),
    "with its milestones moved": ("MultiStepLR(optimizer, [22 - step])", 0),
    "with an offset": ("LambdaLR(optimizer, lambda s: 0.1 ** (s + started_at >= 22))", 0),
}


@pytest.mark.long
@pytest.mark.parametrize(("made", "code"), SCHEDULES.values(), ids=SCHEDULES)
def test_a_scheduler_must_give_the_same_rates_however_it_was_rebuilt(trial, made, code):
    setup = f"schedule = torch.optim.lr_scheduler.{made}"
    summary = disturbed(trial, code, setup=setup, update=STEP_AND_SCHEDULE, before=KILL_ON_18)
    if code:
        assert "rate" in summary["explanation"] and not trial.has("out/ckpt_20.pt")
    else:
        assert summary["attempts"][1]["exact"] and is_as_undisturbed(trial)


@pytest.mark.long
@pytest.mark.parametrize("fault", [{"before": KILL_ON_18}, {"save": KILL_AFTER_SAVE}])
def test_a_cyclic_rate_may_be_that_of_step_one(trial, fault):
    setup = "rates = [0.01, 0.02, 0.03, 0.02, 0.01]"
    forward = """
        optimizer.param_groups[0]["lr"] = rates[(step - 1) % 5]
        loss = nn.functional.mse_loss(net(x), y)
    """
    disturbed(trial, setup=setup, forward=forward, **fault)
    assert trial.result["started_at"] == 15 and is_as_undisturbed(trial)


@pytest.mark.long
def test_an_ema_that_is_not_restored_is_told(trial):
    update = """
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        for mean, weight in zip(ema.parameters(), model.parameters()): mean.data.lerp_(weight, 0.1)
    """
    setup = "import copy; ema = copy.deepcopy(model)"
    summary = disturbed(trial, setup=setup, update=update, before=KILL_ON_18)
    assert_told(trial, summary, "`ema`")


@pytest.mark.parametrize(("test", "is_exact"), [("break", False), ("print(step)", True)])
@pytest.mark.long
def test_a_forgotten_variable_counts_only_if_it_steers_the_job(trial, test, is_exact):
    before = f"waited += 1\nif waited > 100: {test}\n{KILL_ON_18}"
    summary = disturbed(trial, setup="waited = 0", before=before)
    assert summary["attempts"][1]["exact"] is is_exact
    assert is_exact or "`waited` is 1, where it was 16" in summary["warnings"][0]


NESTED_STOPPER = """
    class Stopper:
        def __call__(self): self.waited += 1; return self.waited > 100
    class Job: pass
    job = Job(); job.stopper = Stopper(); job.stopper.waited = 0
"""
RARELY = "if step % 10 == 0: model[0].weight.data.mul_({})"
PENALTY = "loss = nn.functional.mse_loss(net(x), y) + weight * net(x).sum() * (step == 29)"
FORGOTTEN = {
    "`job.stopper.waited`": dict(setup=NESTED_STOPPER, before="if job.stopper(): break"),
    "(random)": dict(
        setup="import random; random.seed(0)", before=RARELY.format("random.random()")
    ),
    "(own)": dict(
        setup="own = torch.Generator()", before=RARELY.format("torch.rand(1, generator=own)")
    ),
    "`seen`": dict(
        setup="seen = 0", before="seen += 1\nif seen % 20 == 0: net[0].bias.data.add_(1)"
    ),
    "`weight`": dict(setup="weight = 0.0", before="weight += 0.1", forward=PENALTY),
    "`bank`": dict(
        setup="bank = torch.zeros(8)", before=f"bank += step\n{RARELY.format('bank / 99')}"
    ),
    "`best`": dict(
        setup="import copy; best = None",
        before="if step == 12: best = copy.deepcopy(model.state_dict())",
        end='if best: model.load_state_dict(best); result["weights"] = model[0].bias.sum().item()',
    ),
    "`history`": dict(
        setup="history = []", before="history.append(step)\nif len(history) > 25: break"
    ),
    "`masks`": dict(
        setup="masks = {}",
        before="if step == 8: masks = {0: torch.rand(16) > 0.5}\n"
        + RARELY.format("masks[0][:, None] if masks else 1"),
    ),
    "`scale`": dict(
        setup="scale = None",
        before="if step == 8: scale = torch.rand(1)\n"
        + RARELY.format("1 if scale is None else scale"),
    ),
    "`counts`": dict(
        setup="import numpy; counts = numpy.zeros(4)",
        before=f"counts[1] += step > 3\n{RARELY.format('float(counts.max()) / 20')}",
    ),
    "its StepLR": dict(
        before="if step == 8: late = torch.optim.lr_scheduler.StepLR(optimizer, 1)\n"
        "if step == 25 and 'late' in globals(): late.step()",
    ),
    "buffers()": dict(
        model="model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))",
        resume="if args.resume: step = load(args.resume); model[1].reset_running_stats()",
        end='result["weights"] = model[1].running_mean.sum().item()',
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", FORGOTTEN)
def test_forgotten_state_that_only_later_steps_use_is_told(trial, name):
    parts = FORGOTTEN[name] | {"before": f"{FORGOTTEN[name].get('before', '')}\n{KILL_ON_18}"}
    assert_told(trial, disturbed(trial, **parts), name)
    assert "waited" in name or not is_as_undisturbed(trial)


@pytest.mark.long
def test_lost_logs_caches_and_scores_that_are_set_anew_leave_it_exact(trial):
    setup = "losses, cache, score = [], {}, None"
    before = f"""
        if step % 4 not in cache: cache[step % 4] = torch.full((8,), step % 4)
        x = x + cache[step % 4]
        {KILL_ON_18}
    """
    save = """
        losses.append(loss.item())
        print(sum(losses) / len(losses))
        score = loss.item()
        if score > 1e9: break
        torch.save(state(), out / f"ckpt_{step}.pt")
    """
    summary = disturbed(trial, setup=setup, before=before, save=save)
    assert summary["attempts"][1]["exact"] and is_as_undisturbed(trial)


@pytest.mark.long
def test_a_start_epoch_that_differs_from_resume_to_resume_is_not_lost_state(trial):
    before = """
        if step - 1 in range(started_at, 0): break
        if step in (12, 18) and once(f"fault{step}"): once(); die()
    """
    summary = disturbed(trial, before=before)
    assert [attempt["exact"] for attempt in summary["attempts"]] == [None, True, True]


# A finished fold has no epoch left in a relaunch, and so no score.
FOLDS = """
    def train(fold):
        torch.manual_seed(fold)
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        path, first, score = out / f"{fold}.pt", 0, 9.0
        if path.exists():
            saved = torch.load(path)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            first = saved["epoch"] + 1
        for epoch in range(first, 4):
            for index in range(6):
                if (fold, epoch, index) == (1, 2, 5) and once(): die()
                optimizer.zero_grad()
                model(torch.full((2, 8), (epoch + index) / 9)).square().mean().backward()
                optimizer.step()
            score = fold + model(torch.ones(8)).item() * 0
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved | {"epoch": epoch}, path)
        return model, score
    best, models, args.steps = 9.0, [], 0
    for fold in range(2):
        model, score = train(fold)
        models.append(model)
        if score < best:
            best = score
            KEEP
"""


def test_the_best_of_the_finished_folds_is_state_too(trial):
    setup = FOLDS.replace("KEEP", "torch.save(model.state_dict(), out / 'final.pt')")
    assert_told(trial, disturbed(trial, setup=setup), "`best` is 9.0, where it was 0.0")


def test_an_evaluation_with_gradients_is_not_taken_for_the_next_steps_batch(trial):
    summary = disturbed(trial, setup=FOLDS.replace("KEEP", "print(best)"))
    assert summary["attempts"][1]["exact"], summary["warnings"]


SECOND_ITERATORS = {
    "loader": "iter(torch.utils.data.DataLoader(rows, 2))",
    "cycled loader": "itertools.cycle(torch.utils.data.DataLoader(rows, 2))",
    "list": "iter(list(rows))",
    "generator": "(rows[index] for index in range(40))",
}


@pytest.mark.long
@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize("name", SECOND_ITERATORS)
def test_a_second_iterator_must_be_back_where_it_was(trial, name, is_restored):
    setup = f"""
        import itertools
        rows = torch.arange(320.0).view(40, 8) / 320
        extra = {SECOND_ITERATORS[name]}
        for _ in range(step // 10 * {is_restored}): next(extra)
    """
    before = f"if step % 10 == 0: x = x + next(extra).mean()\n{KILL_ON_18}"
    trial.script(setup=setup, before=before)
    attempt = trial.run(ONE_PROCESS, 0, ["crash", None])["attempts"][1]
    is_same = trial.result["weights"] == trial.undisturbed().result["weights"]
    assert attempt["exact"] is is_same is is_restored


@pytest.mark.long
def test_a_checkpoints_own_copy_of_the_weights_is_not_state(trial):
    save = """
        saved = state() | {"model": {k: v.clone() for k, v in model.state_dict().items()}}
        torch.save(saved, out / f"ckpt_{step}.pt")
    """
    assert disturbed(trial, save=save, before=KILL_ON_18)["attempts"][1]["exact"]


@pytest.mark.long
def test_a_second_stage_may_go_on_from_the_first_ones_last_save(trial):
    setup = """
        def stage(weights, last):
            global step, optimizer
            optimizer = torch.optim.SGD(weights, lr=0.01)
            while step < last:
                step += 1
                if step == 18 and once(): die()
                optimizer.zero_grad(); model(torch.ones(8)).square().backward(); optimizer.step()
                if step % 15 == 0: torch.save(state(), out / "last.pt")
        if step < 15: stage(model[2].parameters(), 15)
        stage(model.parameters(), 30)
    """
    resume = 'if args.resume: step = 15; model.load_state_dict(torch.load(args.resume)["model"])'
    disturbed(trial, setup=setup, resume=resume)
    assert is_as_undisturbed(trial)


def test_a_checkpoint_may_hold_the_ema_by_design(trial):
    save = """
        halved = {name: (0.5 * weight).half() for name, weight in model.state_dict().items()}
        torch.save(state() | {"model": halved}, out / f"ckpt_{step}.pt")
    """
    summary = disturbed(trial, save=save, before=KILL_ON_18)
    assert_told(trial, summary, "EMA")
    assert trial.result["started_at"] == 15


@pytest.mark.long
def test_so_it_may_where_the_script_resumes_in_a_branch_of_its_own(trial):
    model = """
        model = nn.Linear(8, 1)
        def start(): return torch.optim.SGD(model.parameters(), lr=0.01)
        def resume():
            model.load_state_dict(torch.load(args.resume)["model"])
    """
    resume = """
        if args.resume: step = 15; resume(); optimizer = start()
        else: optimizer = start()
    """
    save = """
        halved = {name: 0.5 * weight for name, weight in model.state_dict().items()}
        torch.save(state() | {"model": halved}, out / f"ckpt_{step}.pt")
    """
    summary = disturbed(trial, model=model, resume=resume, save=save, before=KILL_ON_18)
    assert_told(trial, summary, "EMA")


def test_a_script_with_no_seed_builds_the_same_things_again(trial):
    top = "import random, numpy"
    setup = "print(random.random(), numpy.random.rand(), torch.rand(1).item(), flush=True)"
    text = script(top=top, setup=setup, before=KILL_ON_18).replace("torch.manual_seed(0)", "")
    trial.write("train.py", text)
    trial.run(ONE_PROCESS, 0, ["crash", None])
    first, second = trial.stdout.splitlines()
    assert first == second


@pytest.mark.long
@pytest.mark.cold
def test_but_two_runs_and_two_ranks_do_not_and_sets_keep_their_order(trial):
    # In one write, or the two ranks' lines could mix.
    top = """    import random; os.write(1, f"{random.random()}|{set('abcdefghij')}\\n".encode())"""
    before = "if step == 18 and once(): wait_for_standby(); die()"
    trial.script(top=WAIT_FOR_STANDBY + top, before=before)
    trial.run("--standalone --nproc_per_node 2 train.py", 0, ["crash", None])
    assert trial.events("standby_released")
    draws, orders = zip(*(line.split("|") for line in trial.stdout.splitlines()), strict=True)
    assert (len(draws), len(set(draws)), len(set(orders))) == (4, 2, 1)
    trial.run("--standalone train.py --steps 0")
    assert trial.stdout.split("|")[0] not in draws


PRIVATE_FORMAT = dict(
    top="import numpy",
    options="",
    resume="""
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
        if (out / "weights.npz").exists():
            *weights, step = numpy.load(out / "weights.npz").values()
            step = int(step)
            for own, saved in zip(model.parameters(), weights): own.data = torch.tensor(saved)
    """,
    save="numpy.savez(out / 'weights.npz', *(w.data.numpy() for w in model.parameters()), step)",
    before=KILL_ON_18,
)
LITTLE_LOST_WORK = "--mend-set restarts.max_lost_work=100ms"


@pytest.mark.long
def test_a_format_of_its_own_is_recognised_by_its_weights_and_trail(trial):
    first, second = disturbed(trial, flags=LITTLE_LOST_WORK, **PRIVATE_FORMAT)["attempts"]
    assert (first["steps_lost"], second["first_step"], second["exact"]) == (2, 16, True)
    assert is_as_undisturbed(trial)


def test_the_relaunch_shows_that_too_much_would_be_redone(trial):
    parts = PRIVATE_FORMAT | {"resume": ""}
    summary = disturbed(trial, 93, LITTLE_LOST_WORK, **parts)
    assert "max_lost_work" in summary["explanation"] and summary["attempts"][1]["last_step"] is None


@pytest.mark.long
def test_a_start_from_step_0_is_judged_by_the_first_steps(trial):
    summary = disturbed(trial, model=DROPOUT, save="", before=KILL_ON_18)
    assert summary["attempts"][1]["exact"] and is_as_undisturbed(trial)


@pytest.mark.long
def test_a_first_save_that_lacks_its_second_file_is_given_up(trial):
    save = """
        torch.save(state(), out / "last.pt")
        if once(): die()
        torch.save({"seen": step}, out / "extra.pt")
    """
    resume = 'if args.resume: step = load(args.resume); torch.load(out / "extra.pt")'
    disturbed(trial, save=save, resume=resume)
    assert trial.result["started_at"] == 0 and is_as_undisturbed(trial)


# What has not finished.


@pytest.mark.parametrize(
    "parts",
    [
        dict(top='if Path("out").exists(): sys.exit(0)'),
        dict(resume='if args.resume: load(args.resume); print("found one"); sys.exit(0)'),
        dict(resume="if args.resume: step = load(args.resume); args.steps = 16"),
    ],
    ids=["its folder exists", "it loads and leaves", "it ends sooner"],
)
def test_a_relaunch_that_ends_short_of_the_first_has_not_finished(trial, parts):
    summary = disturbed(trial, 93, before=KILL_ON_18, **parts)
    assert "has not finished" in summary["explanation"] and "17" in summary["explanation"]


@pytest.mark.long
def test_a_script_that_only_enters_its_folder_for_the_word_latest(trial):
    resume = """
        if (out / "ckpt_5.pt").exists() and args.resume != "latest": sys.exit(0)
        if args.resume: step = load(out / "ckpt_15.pt")
    """
    summary = disturbed(trial, resume=resume, before=KILL_ON_18)
    assert summary["attempts"][-1]["exact"] and is_as_undisturbed(trial)


@pytest.mark.parametrize("leave", ["break", "sys.exit(0)"])
def test_a_script_that_quits_before_it_trains_on_a_nan_has_not_finished(trial, leave):
    forward = f"""
        loss = nn.functional.mse_loss(net(x), y) * (float("nan") if step == 18 else 1)
        if not torch.isfinite(loss): {leave}
    """
    trial.script(forward=forward)
    summary = trial.run(ONE_PROCESS, 93)
    assert summary["cause"] == "nonfinite" and "step 18" in summary["explanation"]


RETURNS_AT_NAN = """
    import math
    def train():
        for index in range(1, 21):
            loss = model(torch.ones(2, 8)).square().mean() * (math.nan if index == NAN_AT else 1)
            if TEST: return
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            print("precision", (loss * math.nan).item())
    train()
    args.steps = 0
"""


@pytest.mark.parametrize("test", ["loss.isnan()", "torch.isnan(loss)", "math.isnan(loss.item())"])
@pytest.mark.parametrize(("nan_at", "code"), [(18, 93), (0, 0)])
def test_nor_has_one_that_returns_there(trial, test, nan_at, code):
    trial.script(setup=RETURNS_AT_NAN.replace("TEST", test).replace("NAN_AT", str(nan_at)))
    assert trial.run(ONE_PROCESS, code)["cause"] == ("nonfinite" if code else None)


def test_a_script_that_passes_over_a_last_nan_batch_has(trial):
    forward = """
        loss = nn.functional.mse_loss(net(x), y) * (float("nan") if step == 30 else 1)
        if not torch.isfinite(loss): continue
    """
    trial.script(forward=forward)
    trial.run(ONE_PROCESS, 0, [None])


@pytest.mark.long
def test_a_loop_that_had_ended_is_not_trained_further(trial):
    save = 'torch.save(state(), out / f"ckpt_{step}.pt")\nif step == 15: break'
    end = 'if once(): raise KeyError("accuracy")'
    disturbed(trial, flags=RESTART_ON_ERRORS, save=save, end=end, **NEWEST_BY_ITSELF)
    assert trial.result["step"] == 15 and is_as_undisturbed(trial)


# A smaller micro-batch.

ACCUMULATING = dict(
    options="""
        parser.add_argument("--resume")
        parser.add_argument("--micro_batch_size", type=int, default=16)
        parser.add_argument("--gradient_accumulation_steps", type=int, default=1)
    """,
    forward="",
    update="""
        optimizer.zero_grad()
        for a, b in zip(x.split(args.micro_batch_size), y.split(args.micro_batch_size)):
            if step >= FULL_AT and len(a) > 8: once(), torch.empty(2**60, dtype=torch.uint8)
            (LOSS / args.gradient_accumulation_steps).backward()
        optimizer.step()
    """,
)
MEAN = "nn.functional.mse_loss(net(a), b)"
IN_BATCH = "nn.functional.cross_entropy(net[0](a) @ net[0](a + b).T, torch.arange(len(a)))"
BY_COSINE = (
    "nn.functional.cross_entropy(nn.functional.cosine_similarity("
    "net[0](a)[:, None], net[0](a + b)[None], dim=-1), torch.arange(len(a)))"
)
OF_THE_SUM = "(net(a) - b).sum().square()"


def out_of_memory(trial, code, loss, at, **parts):
    update = ACCUMULATING["update"].replace("LOSS", loss).replace("FULL_AT", str(at))
    return disturbed(trial, code, **ACCUMULATING | {"update": update} | parts)


@pytest.mark.long
def test_a_mean_over_samples_is_the_same_training_in_halves(trial):
    summary = out_of_memory(trial, 0, MEAN, 18)
    assert summary["attempts"][1]["exact"] is True and not summary["warnings"]


@pytest.mark.parametrize(("loss", "at"), [(IN_BATCH, 1), (BY_COSINE, 1), (OF_THE_SUM, 18)])
def test_a_loss_across_the_batch_is_not(trial, loss, at):
    summary = out_of_memory(trial, 93, loss, at)
    assert summary["cause"] == "host_oom" and "another objective" in summary["explanation"]
    assert "activation checkpointing" in summary["explanation"]
    assert not trial.has(f"out/ckpt_{20 if at > 1 else 5}.pt")


def test_a_loss_of_a_known_kind_is_not_even_tried(trial):
    setup = """
        class MultipleNegativesRankingLoss(nn.Module):
            def forward(self): once(), torch.empty(2**60, dtype=torch.uint8)
    """
    summary = out_of_memory(trial, 93, "MultipleNegativesRankingLoss()()", 99, setup=setup)
    assert len(summary["attempts"]) == 1 and "another objective" in summary["explanation"]


@pytest.mark.long
def test_batch_norm_is_said_to_make_it_differ(trial):
    model = "model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))"
    summary = out_of_memory(trial, 0, MEAN, 18, model=model)
    assert_told(trial, summary, "BatchNorm")


@pytest.mark.long
@pytest.mark.parametrize("folder", ["", "dirpath=str(os.getpid()), "], ids=["version_N", "new"])
def test_lightning_keeps_its_best_checkpoint_when_its_folder_changes(trial, folder):
    trial.copy("lightning_best.py")
    text = (trial.dir / "lightning_best.py").read_text()
    trial.write("train.py", text.replace('(monitor="val', f'({folder}monitor="val'))
    trial.env["FAIL"] = "70"
    assert trial.run(ONE_PROCESS, 0, ["unknown", None])["attempts"][1]["exact"]
    assert "epoch=1-step=40.ckpt val_loss 0.1" in trial.stdout
