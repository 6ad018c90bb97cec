"""Settings that the probe changes as they reach a framework."""

import pytest

from mendrun.probe.context import Probe
from mendrun.probe.options.framework_settings import report_settings
from mendrun.probe.protocol import Orders


@pytest.fixture
def probe(tmp_path):
    probe = Probe(str(tmp_path))
    probe.orders = Orders(settings={"TrainingArguments": {"fp16": False}})
    return probe


def test_the_program_reports_a_change_at_once(probe):
    probe.orders = probe.orders._replace(args=())
    assert report_settings(probe, "TrainingArguments", {"fp16": True}) == {"fp16": False}
    assert probe.announced == {"TrainingArguments fp16"}


def test_another_process_reports_a_change_only_if_it_trains(probe):
    assert report_settings(probe, "TrainingArguments", {"fp16": True}) == {"fp16": False}
    assert not probe.announced
    probe.events.first_update.fire()
    assert probe.announced == {"TrainingArguments fp16"}
