"""What `mendrun check` can say of a rescue. Only a running job shows it for certain."""

import re
from pathlib import Path

from mendrun.job.job import Job
from mendrun.policy.schema import Policy
from mendrun.preflight.files import head_of

_SCRIPT_BYTES = 2**18
_CALLS_A_TRAINER = r"\w*Trainer\s*\(|LightningCLI\s*\("
_FRAMEWORK = r"(?m)^\s*(?:from|import)\s+(?:transformers|trl|(?:pytorch_)?lightning|composer)\b"
_OWN_LOOP = r"\.backward\s*\("


def rescue_outlook(job: Job, policy: Policy) -> str:
    name = job.program.name
    source = head_of(Path(job.program.cwd, name), _SCRIPT_BYTES).decode(errors="replace")
    if not policy.rescue.enabled:
        return "off (rescue.enabled)"
    if job.profile and job.profile.cannot_resume and not policy.checkpoints.resume:
        return f"not possible: {job.profile.cannot_resume}"
    if re.search(_CALLS_A_TRAINER, source) and re.search(_FRAMEWORK, source):
        sharded = " With ZeRO or FSDP, nothing is saved when a rank dies."
        return f"likely, since {name} calls a Trainer.{sharded}"
    if re.search(_OWN_LOOP, source):
        return (
            f"unlikely, since {name} has a training loop of its own. A failure then costs the steps"
            " since its last checkpoint."
        )
    return (
        "not known before the job runs. It takes Trainer, Lightning's Trainer or Composer's;"
        " `mendrun report` says so after the first step."
    )
