"""A rescue's commands do not wait behind a stack that is slow to take."""

import pytest

from harness import wait_for
from mendrun.probe.protocol import Answering, DumpStack, SignalSent, Stack

SCRIPT = """
import gc, os, threading, time
from _mendrun_probe.context import Probe
gc.unfreeze()
(probe,) = [each for each in gc.get_referrers(Probe) if type(each) is Probe]
obeyed = threading.Event()
probe.events.activity.listen(lambda _: print("obeyed during the dump:", obeyed.wait(30)))
probe.events.rescue_command.listen(lambda command: obeyed.set())
open("ready", "w").close()
while not os.path.exists("answered"):
    time.sleep(0.01)
"""


@pytest.mark.trains
def test_a_command_is_obeyed_while_a_stack_is_being_taken(probe):
    def reply(message):
        if isinstance(message, Stack):
            (probe.dir / "answered").touch()
        if isinstance(message, Answering):
            wait_for(lambda: probe.trial.has("ready"), seconds=30)
            return [DumpStack(), SignalSent(15)]
        return None

    assert probe.run(SCRIPT, reply=reply).stdout == "obeyed during the dump: True\n"
