"""What `mendrun check` can say of a rescue. Only a running job shows it for certain."""

import re
from pathlib import Path

from mendrun.job.job import Job
from mendrun.policy.schema import Policy
from mendrun.preflight.files import head_of

_SCRIPT_BYTES = 2**18
_CALLS_A_TRAINER = r"\w*Trainer\s*\(|LightningCLI\s*\("
_FRAMEWORK = r"(?m)^\s*(?:from|import)\s+(?:transformers|trl|(?:pytorch_)?lightning|composer)\b"
_LATER = "`mendrun status` says after the first steps whether anything stands in the way."
_OWN_LOOP = r"\.backward\s*\("


def rescue_outlook(job: Job, policy: Policy) -> str:
    name = job.program.name
    source = head_of(Path(job.program.cwd, name), _SCRIPT_BYTES).decode(errors="replace")
    if not policy.rescue.enabled:
        return "off (rescue.enabled)"
    has_own_loop = bool(re.search(_OWN_LOOP, source))
    takes_snapshots = has_own_loop and policy.rescue.snapshots
    reason = job.profile and not policy.checkpoints.resume and job.profile.cannot_resume
    if reason and not policy.rescue.snapshots:
        return f"not possible: {reason}"
    if reason and not has_own_loop:
        return f"only by snapshots, since {reason}. {_LATER}"
    if re.search(_CALLS_A_TRAINER, source) and re.search(_FRAMEWORK, source):
        sharded = " With ZeRO or FSDP, only a timed save helps when a rank dies."
        return f"likely, since {name} calls a Trainer.{sharded}"
    if takes_snapshots:
        return f"likely, by snapshots of the loop in {name}. {_LATER}"
    if has_own_loop:
        return f"off for the loop in {name} (rescue.snapshots)"
    return f"not known before the job runs. {_LATER}"
