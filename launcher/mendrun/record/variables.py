"""Makes the two digests that a run folder keeps of the job's variables, since some are secrets.

The marks choose among the runs of one command, so a scheduler's job id must count in them. The
digests by name show whether the chosen run is still the same job, so there it must not.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Mapping

# These differ from one requeue, node or login to the next, and the job is the same.
_PASSING = re.compile(
    r"(SLURM|SRUN|SBATCH|PBS|LSB|PMIX?|OMPI|SSH|XDG|TORCHELASTIC|PET|MASTER|KUBERNETES|MENDRUN)_"
    r"(?!ARRAY_TASK_ID).*|.*_VISIBLE_DEVICES|HOSTNAME|TMPDIR|_|OLDPWD|SHLVL|PYTHONHASHSEED"
)


def marks_of(env: Mapping[str, str]) -> bytes:
    """Give 16 bits for each variable: enough to see a change, and too few to reveal a secret."""
    marks = {zlib.crc32(ascii(item).encode()) & 0xFFFF for item in env.items()}
    return b" ".join(b"%04x" % mark for mark in sorted(marks))


def digests_by_name(env: Mapping[str, str], salt: int) -> dict[str, str]:
    return {
        name: hashlib.sha256(os.fsencode(f"{salt}{value}")).hexdigest()[:8]
        for name, value in env.items()
        if not _PASSING.fullmatch(name)
    }
