"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Callable, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from mendrun import __version__
from mendrun.record import timeline
from mendrun.report.chart import chart_of
from mendrun.report.content import Report
from mendrun.report.formatting import duration, step_time
from mendrun.report.nodes import NodeRecord
from mendrun.report.ranks import rank_chart

MOST_LOGS = 10  # of the newest failures, which bounds the page's size
ACTIVITIES: dict[timeline.Activity, str] = {
    "starting": "Starting",
    "training": "Training",
    "redone": "Rolled back",
    "down": "Down",
    "ending": "After the last step",
}
PHASES = {"data": "Data", "compute": "Compute", "wait": "Waiting for other ranks"}


def render(report: Report, nodes: Sequence[NodeRecord], clean: Callable[[str], str]) -> str:
    environment = Environment(
        loader=PackageLoader("mendrun.report"),
        autoescape=True,
        # A macro's output is a subclass of str, and has been through here already.
        finalize=lambda value: clean(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=duration, step_time=step_time)
    spans = timeline.spans(nodes[0].summary.attempts, nodes[0].until)
    totals = {kind: sum(s.seconds for s in spans if s.activity == kind) for kind in ACTIVITIES}
    failures = [failure for attempt in report.attempts for failure in attempt.failures]
    return environment.get_template("report.html").render(
        report=report,
        chart=chart_of(nodes),
        ranks=rank_chart(nodes[0].folder.root),
        phases=PHASES,
        spans=spans,
        totals=totals,
        activities=ACTIVITIES,
        logs={(f.node.name, f.attempt): f.node.excerpt(f.attempt) for f in failures[-MOST_LOGS:]},
        hardware=nodes[0].summary.hardware,
        version=__version__,
    )
