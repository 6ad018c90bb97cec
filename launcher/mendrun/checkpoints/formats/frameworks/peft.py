"""PEFT adapters: a config beside the adapter's weights."""

from mendrun.checkpoints.formats.listing import Listing
from mendrun.checkpoints.formats.reading import Broken, Unverifiable, failure, missing, read_json
from mendrun.checkpoints.verdict import State, Verdict

_CONFIG = "adapter_config.json"


def recognises(folder: Listing) -> bool:
    return _CONFIG in folder.files


def check(folder: Listing, parts: list[Verdict]) -> Verdict:
    try:
        read_json(folder.path / _CONFIG)
    except (Broken, Unverifiable, OSError) as error:
        return failure(error, _CONFIG)
    if all(part.state is State.SOUND and not part.has_weights for part in parts):
        return missing("adapter_model.safetensors")
    return Verdict(State.SOUND)
