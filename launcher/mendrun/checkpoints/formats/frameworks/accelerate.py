"""The folders of accelerate's `save_state`."""

import re

from mendrun.checkpoints.formats.listing import Listing
from mendrun.checkpoints.verdict import State, Verdict

# The `step` in these counts micro-batches since the last update.
RANDOM_STATES = re.compile(r"random_states_\d+\.pkl")


def recognises(folder: Listing) -> bool:
    return any(map(RANDOM_STATES.fullmatch, folder.files))


def check(folder: Listing, parts: list[Verdict]) -> Verdict:
    if all(part.state is State.SOUND and not part.has_weights for part in parts):
        # A save hook may have written them in a form of its own.
        return Verdict(State.UNKNOWN, f"{folder.path.name} holds no weights in a known format")
    return Verdict(State.SOUND)
