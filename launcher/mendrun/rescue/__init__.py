"""Holds the rules of a rescue: a save that mendrun has the job write, so that no step is lost.

It is pure: it is given the time and the ranks' messages, and `supervisor/attempt/` does the work.
`support.py` says whether a job can be rescued, and `work.py` what the rules can have done.

1. `ranks.py` keeps what this node's ranks have said, and `schedule.py` says when a save is due.
2. `node.py` asks for a rescue, and says for how long the ranks must be left alive.
3. `leader.py` makes one order of all nodes' reports, and moves it through its stages:
   offer, prepare, write, verify, and then done or dropped. `messages.py` has both messages.
4. `stages.py` takes this node through each stage.
5. `choice.py` says whether the job may resume from a rescue, and which ones are still needed.
"""
