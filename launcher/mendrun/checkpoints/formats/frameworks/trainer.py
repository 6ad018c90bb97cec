"""The `checkpoint-N` folders of transformers' Trainer, which writes its state file last."""

from mendrun.checkpoints.formats.frameworks import accelerate
from mendrun.checkpoints.formats.listing import CHECKPOINT_FOLDER, Listing
from mendrun.checkpoints.formats.reading import (
    Broken,
    Unverifiable,
    failure,
    is_count,
    missing,
    read_json,
)
from mendrun.checkpoints.verdict import State, Verdict

_STATE = "trainer_state.json"
_INCOMPLETE = "checkpoint-is-incomplete.txt"


def recognises(folder: Listing) -> bool:
    if _STATE in folder.files or _INCOMPLETE in folder.files:
        return True
    # Scripts with their own loop use the name too, so it takes a sign of Trainer itself.
    if not CHECKPOINT_FOLDER.fullmatch(folder.path.name) or accelerate.recognises(folder):
        return False
    if "training_args.bin" in folder.files:
        return True
    finished = folder.path.parent.glob(f"checkpoint-*/{_STATE}")
    return any(state.parent != folder.path for state in finished)


def check(folder: Listing, parts: list[Verdict]) -> Verdict:
    if _INCOMPLETE in folder.files:
        return Verdict(State.BROKEN, f"{_INCOMPLETE} marks an unfinished save")
    if _STATE not in folder.files:
        return missing(_STATE)
    try:
        step = read_json(folder.path / _STATE).get("global_step")
    except (Broken, Unverifiable, OSError) as error:
        return failure(error, _STATE)
    step = step if is_count(step) else None
    if all(part.state is State.SOUND and not part.has_weights for part in parts):
        # Under another name this may be the output folder, which need hold no weights.
        state = State.BROKEN if CHECKPOINT_FOLDER.fullmatch(folder.path.name) else State.UNKNOWN
        return Verdict(state, "the weights are missing", step=step)
    return Verdict(State.SOUND, step=step)
