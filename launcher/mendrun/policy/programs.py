"""How programs spell their knobs: in general, and for each program that has a profile."""

from typing import Literal

from mendrun.policy.fields import Pattern, Section, SystemText, Text


class Spellings(Section):
    """The names under which programs take each setting that mendrun may change.

    Each is a pattern over a whole key, in lower case and with `_` for `-`. The first that matches
    decides, and one that starts with `!` rules the name out.
    """

    precision: list[Pattern] = []
    # Rows of one notation's words for fp16, bf16 and fp32.
    precision_values: list[tuple[Text, Text, Text]] = []
    fp16_switch: list[Pattern] = []
    micro_batch: list[Pattern] = []
    # The micro-batch when it stands alone, and otherwise the global batch.
    batch: list[Pattern] = []
    accumulation: list[Pattern] = []
    global_batch: list[Pattern] = []
    loader_workers: list[Pattern] = []
    padding_side: list[Pattern] = []
    find_unused_parameters: list[Pattern] = []
    port: list[Pattern] = []
    resume: list[Pattern] = []
    # May as well name where to save, so used for resuming only while they are unset.
    maybe_resume: list[Pattern] = []
    resume_mode: list[Pattern] = []
    # Set for a resume only if the training loop was seen to start at it.
    start_epoch: list[Pattern] = []
    output: list[Pattern] = []
    model: list[Pattern] = []
    tokenizer: list[Pattern] = []
    # The classes of losses for which a smaller micro-batch is another objective.
    batch_losses: list[Pattern] = []
    # File and folder names.
    step_folders: list[Pattern] = []
    not_checkpoints: list[Pattern] = []


class Profile(Section):
    """What a known program accepts, which its parser does not show."""

    match: Pattern
    # Settings that the job must give as well, each with a pattern for its whole value.
    having: dict[str, Pattern] = {}
    style: Literal["flags", "overrides", "config"] | None = None
    # Settings that it takes although a job may not mention them, with their defaults.
    defaults: dict[str, Text | None] = {}
    # Settings that make it resume, with the placeholders of `checkpoints.resume`.
    resume: dict[str, SystemText | None] | None = None
    # Why it cannot resume at all, or after a change of micro-batch.
    cannot_resume: Text | None = None
    fixed_micro_batch: Text | None = None
    spellings: Spellings = Spellings()
