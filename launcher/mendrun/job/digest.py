"""The digest by which a rerun finds its unfinished run. Changing it makes requeued jobs forget."""

import hashlib
import json

from mendrun.job.configs.discovery import config_names, deepspeed_names
from mendrun.job.program import Program

# Fixed by the run folders that exist, which were made when no other configs were read.
_COUNTED_SUFFIXES = (".yaml", ".yml", ".json", ".hjson")


def job_digest(program: Program) -> str:
    """The same for the same folder, script, arguments and configs, under any launcher."""
    configs: dict[str, list[str]] = {}
    names = list(config_names(program))
    for name in names:
        if name in program.configs and name not in configs and name.endswith(_COUNTED_SUFFIXES):
            configs[name] = sorted(map(str, program.configs[name].items()))
            names += deepspeed_names(program.configs[name])
    text = json.dumps([program.cwd, program.name, program.args, list(configs.values())])
    return hashlib.sha256(text.encode()).hexdigest()[:16]
