"""Runs the checks of the GPUs and of the job before a first launch."""

from mendrun.job.job import Job
from mendrun.preflight.checks import Finding, run_checks
from mendrun.recovery.launch_rules import Forecast, decide_at_launch, has_launch_rule
from mendrun.recovery.types import Decision, Restart
from mendrun.supervisor.rounds import agree_on_forecast
from mendrun.supervisor.services import Services


def gpu_fault(services: Services) -> str | None:
    """Why this node must not be used."""
    health, cluster = services.health.check(), services.cluster
    if health.state == "unhealthy" and not services.observe:
        return health.explanation + (f", on {cluster.name}" if cluster.rendezvous else "")
    if health.findings:
        services.journal.warn(f"{health.library}: {health.explanation}.")
    return None


def starts_as_given(job: Job, services: Services) -> bool:
    """Whatever GPUs the other nodes have."""
    possible = (services.hardware.bf16, False)
    has_rule = any(has_launch_rule(services.policy, job, bf16) for bf16 in possible)
    return not has_rule and not any(finding.certain for finding in _findings(job, services))


def first_launch(launch: Restart, services: Services) -> Decision:
    """Apply the launch rules, and then answer each failure that any node knows will come."""
    policy, machine = services.policy, services.machine(launch.state)
    decision = decide_at_launch(policy, launch, Forecast(), machine, services.observe)
    answered: list[Forecast] = []
    while True:
        certain = warn_of_findings(decision.job, services) if isinstance(decision, Restart) else []
        own = next((forecast for forecast in certain if forecast not in answered), Forecast())
        forecast = agree_on_forecast(own, services)
        if forecast.cause is None:
            return decision
        answered.append(forecast)
        if isinstance(decision, Restart):
            services.journal.tell("finding", forecast.text, cause=forecast.cause)
            decision = decide_at_launch(policy, decision, forecast, machine)


def warn_of_findings(job: Job, services: Services) -> list[Forecast]:
    """Returns those that call for more than a warning."""
    certain = []
    for finding in _findings(job, services):
        if finding.certain and not services.observe:
            certain.append(Forecast(finding.cause, finding.text))
        elif not finding.is_often_harmless:
            services.journal.warn(finding.text)
    return certain


def _findings(job: Job, services: Services) -> list[Finding]:
    try:
        return run_checks(job, services.hardware)
    except Exception as error:  # a check's own bug must not keep a job from starting
        services.journal.internal_error(error, "The checks before launch were skipped")
        return []
