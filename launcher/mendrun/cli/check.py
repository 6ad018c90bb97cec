"""`mendrun check`: the hardware, and what is wrong with a command. It launches nothing."""

import os
from collections.abc import Sequence
from contextlib import closing

from mendrun import exits
from mendrun.cli.launch import hardware_of, job_of, policy_for, require_runnable
from mendrun.cli.options import POLICY_OPTIONS, MendOptions, torchrun
from mendrun.cli.parser import SubcommandParser
from mendrun.hardware.health import HealthWatch
from mendrun.job.launchers import parse_launch
from mendrun.preflight.checks import run_checks
from mendrun.preflight.files import unreadable_configs
from mendrun.preflight.libraries import RESCUE_NEEDS, capabilities_off
from mendrun.preflight.rescue import rescue_outlook
from mendrun.text import printable


def main(words: Sequence[str]) -> int:
    about = (
        "Check the hardware, a command and its configs, and launch nothing."
        " Exits 93 for a certain failure, 75 for an unhealthy GPU, and otherwise 0."
    )
    parser = SubcommandParser("check", about, POLICY_OPTIONS)
    parser.add_argument(
        "command",
        nargs="*",
        metavar="COMMAND",
        help="any command, or torchrun's arguments; without one, only the hardware is checked",
    )
    options, command = parser.read_command(words)
    return run(command, options)


def run(command: Sequence[str], options: MendOptions) -> int:
    is_torchruns = command and (command[0].startswith("-") or command[0].endswith(".py"))
    launch = parse_launch([*torchrun(), *command] if is_torchruns else command, os.environ)
    policy = policy_for(launch, options)
    if command:
        require_runnable(launch)
    hardware = hardware_of(launch)
    with closing(HealthWatch(hardware)) as watch:
        health = watch.check()
    job = job_of(launch, policy)
    findings = [*unreadable_configs(job), *run_checks(job, hardware)] if command else []

    lines = [f"Hardware: {hardware.describe()}"]
    if hardware.gpus or not hardware.known:
        lines.append(f"GPU health: {health.state} ({health.explanation})")
    lines += [f"{'Error' if f.certain else 'Warning'} ({f.cause}): {f.text}" for f in findings]
    if command and not findings:
        lines.append("Nothing wrong was found in the command or its configs.")
    if command:
        off = capabilities_off(job)
        lines += dict.fromkeys(each.text for each in off)
        if not any(each.capability in RESCUE_NEEDS for each in off):
            lines.append(f"Rescue: {rescue_outlook(job, policy)}")
    print(printable("\n".join(lines)))
    if health.state == "unhealthy":
        return exits.RETRY_ELSEWHERE
    return exits.HOPELESS if any(finding.certain for finding in findings) else exits.SOUND
