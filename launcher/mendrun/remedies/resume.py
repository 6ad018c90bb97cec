"""Tells the job where to resume, in whatever way it can be told."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mendrun.errors import CannotApply
from mendrun.job.arguments import read_arguments
from mendrun.job.find_settings import new_setting, typed
from mendrun.job.job import Job, Resume, ResumeWay, describe
from mendrun.job.program import Scalar
from mendrun.job.settings import Setting, matching, normal
from mendrun.policy.programs import Profile
from mendrun.probe.protocol import LoopStart

AUTOMATIC = ("auto", "latest", "last", "true")


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint to resume from, as far as telling the job needs to know it."""

    path: Path
    paths: tuple[Path, ...]
    step: int  # by the probe's count
    format: str = ""
    file: Path | None = None  # a folder's one tensor file
    ambiguous: bool = False  # several files, none of which holds the whole state
    shards: tuple[Path, ...] = ()  # a folder's safetensors files
    loop_start: LoopStart | None = None
    is_rescue: bool = False
    model: int = 0  # the training that it belongs to
    is_snapshot: bool = False


def resume_from(job: Job, point: ResumePoint, template: list[str] | None, form: int = 0) -> Job:
    """Tell the job where to resume. `form` picks among the ways to spell the path."""
    if point.is_snapshot:
        path = str(point.path)
        way = ResumeWay.BY_PROBE
        resume = Resume(path, (path,), point.step, way=way, model=point.model, is_snapshot=True)
        return replace(job, resume=resume)
    if job.profile and job.profile.cannot_resume and not template:
        raise CannotApply(job.profile.cannot_resume)
    forms = possible_edits(job, point, template)
    edits = forms[min(form, len(forms) - 1)] if forms else ()
    if job.remedies.sets_start_epoch and (start := point.loop_start):
        for setting in start_settings(job, start):
            edits += (edit(setting, start.value),)
            job = job.noting(describe(setting, start.value))
    way = way_of(job, point, has_template=template is not None, has_edits=bool(edits))
    resume = Resume(
        path=str(point.path),
        paths=tuple(map(str, point.paths)),
        step=point.step,
        edits=edits,
        way=way,
        form=form,
        forms=len(forms) if way is ResumeWay.BY_SETTING else 0,
        model=point.model,
    )
    return replace(job, resume=resume)


def way_of(job: Job, point: ResumePoint, has_template: bool, has_edits: bool) -> ResumeWay:
    if point.is_rescue:
        return ResumeWay.BY_PROBE
    if job.observed.trainings > 0 and point.format in ("trainer", "lightning"):
        return ResumeWay.BY_SETTING if has_template else ResumeWay.BY_FRAMEWORK
    return ResumeWay.BY_SETTING if has_edits else ResumeWay.BY_ITSELF


def possible_edits(
    job: Job, point: ResumePoint, template: list[str] | None
) -> list[tuple[Setting, ...]]:
    """List the sets of edits to try in turn: the user's, the known program's, or else guesses."""
    if template is not None:
        return [from_template(job, template, point)]
    if job.profile and job.profile.resume is not None:
        return [from_profile(job, job.profile, point)]
    if job.observed.trainings > 1:  # a setting would reach each of them
        return []
    forms = guesses(job, point)
    if point.is_rescue:  # a script that is told "latest" would look for it in vain
        return [form for form in forms if any(str(point.path) in str(e.value) for e in form)][:1]
    return forms


def told_latest(resume: Resume) -> Resume | None:
    """Some scripts refuse an output folder that exists, unless they are told this word."""
    paths = [each for each in resume.edits if each.value == resume.path and not resume.in_process]
    edits = tuple(edit(each, "latest") if each in paths else each for each in resume.edits)
    return replace(resume, edits=edits, forms=0) if paths else None


def guesses(job: Job, point: ResumePoint) -> list[tuple[Setting, ...]]:
    """Return the sets of edits that may make the job resume, the likeliest first."""
    settings = resume_settings(job, point)
    modes = resume_modes(job)
    if not settings:
        return [modes] if modes else []
    best = settings[0]
    paths = [setting for setting in settings if not setting.is_boolean]
    # `--resume` may only say whether, and `--resume_path` from where.
    path = next((p for p in paths if p.name.startswith(f"{best.name}_")), None)
    best = path if path and best.is_boolean else best
    enablers = [p for p in settings if p.is_boolean and best.name.startswith(f"{p.name}_")]
    forms = with_each_value(settings, best, point, enablers)
    if best.is_boolean and paths and not point.ambiguous:
        forms += with_each_value(settings, paths[0], point, [best])[:1]
    return [(*modes, *form) for form in forms]


def resume_modes(job: Job) -> tuple[Setting, ...]:
    """Edits such as `--init_from=scratch` to `resume`."""
    modes = matching(job.settings, job.spellings.resume_mode)
    return tuple(edit(p, "resume") for p in modes if "resume" in p.choices or p.word == "scratch")


def start_settings(job: Job, start: LoopStart) -> list[Setting]:
    """For a loop that the probe saw start at a setting, as in `range(args.start_epoch, ...)`."""
    starts = matching(job.settings, job.spellings.start_epoch)
    name = start.setting
    named = [p for p in starts if p.name.rpartition(".")[2] == normal(name) and p.is_parsed]
    return named if len({p.name for p in named}) == 1 else []


def with_each_value(
    settings: list[Setting], setting: Setting, point: ResumePoint, enablers: list[Setting]
) -> list[tuple[Setting, ...]]:
    # Whichever of an argument and a config wins, no older resume point is left in either.
    namesakes = [other for other in settings if other.name == setting.name]
    on = [edit(enabler, enabler.turned(True)) for enabler in enablers]
    return [(*on, *(edit(p, value) for p in namesakes)) for value in spellings_of(point, setting)]


def resume_settings(job: Job, point: ResumePoint) -> list[Setting]:
    """First the one with which the user resumed this run before, then by its name."""
    names = job.spellings
    settings = [p for p in job.settings if p.is_parsed and not is_count(p)]
    sure = sorted(matching(settings, names.resume), key=lambda p: p.rank_among(names.resume) or 0)
    maybe = [
        setting
        for setting in matching(settings, names.maybe_resume)
        if not setting.is_boolean and (setting.is_unset or is_earlier(setting, point))
    ]
    return sorted(sure + maybe, key=lambda setting: not is_earlier(setting, point))


def is_count(setting: Setting) -> bool:
    return not setting.is_boolean and setting.word.lstrip("-").isdecimal()


def is_earlier(setting: Setting, point: ResumePoint) -> bool:
    """Say whether it names another checkpoint of the series, as ckpt_10.pt is to ckpt_20.pt."""
    path = Path(str(setting.value))
    same_series = re.sub(r"\d+", "0", path.name) == re.sub(r"\d+", "0", point.path.name)
    return same_series and path.name != point.path.name


def spellings_of(point: ResumePoint, setting: Setting) -> Sequence[Scalar]:
    """Return the values that this option may want, the likeliest first."""
    path = str(point.path)
    parent = str(point.path.parent)
    if setting.is_boolean:
        is_typed = setting.kind in ("switch", "truthy") or setting.choices or not setting.given
        return [setting.turned(True)] if is_typed else [setting.turned(True), path]
    if setting.choices:
        return [next((word for word in setting.choices if word.lower() in AUTOMATIC), path)]
    if setting.word in AUTOMATIC:
        return [setting.value, path]
    wants_folder = setting.name.endswith(("dir", "folder")) and bool(point.path.suffix)
    names_parent = not setting.is_unset and Path(str(setting.value)).name == point.path.parent.name
    if point.format == "deepspeed" or wants_folder or names_parent:
        return [parent, path]
    if point.ambiguous:
        names = ", ".join(path.name for path in point.paths)
        raise CannotApply(f"{setting.label()} could take any of {names}; set checkpoints.resume")
    return [path, str(point.file or parent)]


def edit(setting: Setting, value: Scalar) -> Setting:
    # Hydra refuses a bare epoch=1-step=20.ckpt; it and OmegaConf both take the quotes off.
    is_text = isinstance(value, str) and not value.startswith("[")
    if setting.kind == "override" and is_text and re.search(r"[=,()\[\]{}]", str(value)):
        value = f"'{value}'"
    return replace(setting, value=value, given=True)


def fill(text: str, point: ResumePoint) -> str:
    digits = "".join(c if c.isdigit() else " " for c in point.path.name).split()
    values = {
        "path": point.path,
        "file": point.file or point.path,
        "shards": ",".join(map(str, point.shards)),
        "parent": point.path.parent,
        "step": int(digits[-1]) if digits else point.step,  # as the job itself counts
    }
    for name, value in values.items():
        text = text.replace(f"{{{name}}}", str(value))
    return text


def from_template(job: Job, template: list[str], point: ResumePoint) -> tuple[Setting, ...]:
    edits = read_arguments([fill(word, point) for word in template], job.program.options)
    # The user may have typed the same option short, or abbreviated.
    typed_as = {setting.address: setting.key for setting in job.settings}
    return tuple(replace(each, key=typed_as.get(each.address, each.key)) for each in edits)


def from_profile(job: Job, profile: Profile, point: ResumePoint) -> tuple[Setting, ...]:
    edits = []
    for key, text in (profile.resume or {}).items():
        value = typed(text and fill(text, point))
        fresh = new_setting(job.program, profile.style, key, False if value is True else None)
        given = [p for p in job.settings if p.name == fresh.name and p.given and p.kind != "live"]
        edits += [edit(setting, value) for setting in given or ([] if text is None else [fresh])]
    return tuple(edits)
