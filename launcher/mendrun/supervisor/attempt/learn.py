"""What an attempt has shown about the job: its real program, its options and how it trains."""

import re
from dataclasses import replace

from mendrun.job.configs.discovery import with_configs
from mendrun.job.job import Job, Observed, Remedies
from mendrun.job.program import Option, Program
from mendrun.monitor.workers import Worker, Workers
from mendrun.probe.protocol import Setup
from mendrun.remedies.precision import lowest_precision

_VARIABLES = re.compile(
    r"PYTORCH_\w*ALLOC_CONF|ACCELERATE_DEEPSPEED_CONFIG_FILE|\w*(PRECISION|DTYPE)"
)


def learn(job: Job, workers: Workers) -> Job:
    """The job is what the workers run, whatever mendrun was given."""
    lead = workers.lead
    if lead is None or (workers.some_unprobed and not lead.trains and not lead.failed):
        return replace(job, observed=replace(job.observed, probed=False))
    if lead.trains and not lead.is_mended:  # a shell script's later training
        finished = Observed(finished_stages=job.observed.finished_stages)
        job = replace(job, remedies=Remedies(), resume=None, observed=finished)
    program = job.program
    is_edited = bool(job.remedies.program or job.resume)
    if not (is_edited and job.observed.seen):
        # Edits also go into the command itself, where it shows the script's arguments.
        args = program.args if is_edited and job.launch.program == lead.program else lead.args
        variables = {name: value for name, value in lead.env.items() if _VARIABLES.fullmatch(name)}
        program = Program(lead.program, args, lead.hello.cwd, variables=variables)
    program = with_configs(_with_reports(program, [lead, *workers.main[:1]]))
    return replace(job, program=program, observed=_observed(job.observed, workers))


def _with_reports(program: Program, workers: list[Worker]) -> Program:
    """An attempt that ended early has shown less than an earlier one, so nothing is forgotten."""
    options = {option.flags: option for option in program.options}
    settings = {source: dict(values) for source, values in program.settings.items()}
    in_config = program.options_in_config
    for worker in workers:
        for parser in worker.options:
            in_config |= parser.in_config
            for option in parser.options:
                options.setdefault(option.flags, Option(*option))
        for each in reversed(worker.settings):
            settings[each.source] = {**each.values, **program.settings.get(each.source, {})}
    return replace(
        program, options=tuple(options.values()), settings=settings, options_in_config=in_config
    )


def _observed(before: Observed, workers: Workers) -> Observed:
    main = workers.main
    update = next((worker.first_update for worker in main if worker.first_update), None)
    crashes = [w.crash.setup for w in sorted(main, key=lambda w: w.crashed_at) if w.crash]
    setups = [*crashes[:1], *([update.setup] if update else []), Setup()]  # the later one first
    dtypes = next((setup.dtypes for setup in setups if setup.dtypes), None)
    precision = lowest_precision(dtypes) if dtypes else None
    finished = {w.stage for w in workers.all if w.has_finished and not w.is_helper}
    finished -= {worker.stage for worker in main}
    trainings = max(
        (max(w.trainer_calls, w.earlier_models and w.earlier_models + 1) for w in main), default=0
    )
    return Observed(
        seen=True,
        finished_stages=tuple(sorted({*before.finished_stages, *finished})),
        batch_sizes=next((s.batch_sizes for s in setups if s.batch_sizes), before.batch_sizes),
        # Before the first update, fp32 weights may only mean that nothing has been cast yet.
        precision=precision if update or precision != "fp32" else None,
        padding_sides=setups[0].padding_sides,
        flips_padding=setups[0].flips_padding,
        loader_workers=max((worker.loader_workers for worker in main), default=0),
        passes_per_step=update.batches if update else before.passes_per_step,
        modules=setups[0].modules,
        trainings=max(trainings, before.trainings),
    )
