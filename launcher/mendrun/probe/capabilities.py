"""Lists what the probe can do, in the parts that are turned off when a library lacks a name."""

from __future__ import annotations


class Capability:
    """One thing that works with all of its rows in `patch_table.py`, or not at all."""

    def __init__(self, name: str, without: str, needs: Capability | None = None) -> None:
        self.name = name  # the user is told "<name> is off"
        self.without = without  # what that means, for the manual
        self.needs = needs

    def with_its_needs(self) -> list[Capability]:
        return [self, *(self.needs.with_its_needs() if self.needs else ())]


_OWN_SAVES = "A failure costs the steps since the job's own last checkpoint."
_NO_REMEDY = "The remedy cannot be confirmed, so the job stops with its cause."
_NO_OPTIONS = "Remedies know only the options that the command and its configs show."

# Watching a training.
STEPS = Capability("Step detection", "No loss is judged, no resume is proven, nothing is rescued.")
LOSS_SCALER = Capability(
    "Reading the loss scale", "A collapse of GradScaler's scale is missed.", needs=STEPS
)
ENGINE_STEPS = Capability(
    "Step detection in pipelines", "A direct call of autograd's engine is missed.", needs=STEPS
)
COMPILED_CODE = Capability(
    "Watching compiled code", "Steps that are made inside `torch.compile` may be missed."
)
DTYPES = Capability("Reading the precision", "Only the job's settings show its precision.")
BUFFERS = Capability("The check of buffers", "NaN in BatchNorm's statistics shows only in a save.")
LOADERS = Capability("Watching DataLoaders", "Empty loaders and the data's position are not seen.")
SCHEDULES = Capability("Comparing schedulers", "A resume is judged by its first rates alone.")
INPUTS = Capability("Comparing inputs", "A hand-written loop's resume is judged without them.")
NAN_TESTS = Capability("Watching tests for NaN", "A function that returns at a NaN is not seen to.")
LEDGER = Capability(
    "Watching torch's saves", "Files that `torch.save` writes may not be the run's."
)
SAFETENSORS = Capability("Watching safetensors", "Files that it writes may not be the run's.")
MAPPED_READS = Capability("Watching mapped reads", "A file that `safe_open` reads is not noted.")
TOKENIZER_FILES = Capability("Watching tokenizers' files", "They are not known as part of a save.")

# Comparing ranks, and looking into failures.
STEP_TIMES = Capability("Straggler detection", "The ranks' step times are not compared.")
FETCH_TIMES = Capability("Timing loader workers", "A slow rank's loader is not told from the rest.")
REPLICAS = Capability("Drift detection", "The replicas' weights are not compared.")
COLLECTIVES = Capability("Reading the flight recorder", "A hang is explained by stacks alone.")
GROUPS = Capability("Watching process groups", "A hang in joining or leaving one is not explained.")
SLOW_FORWARD = Capability("Seeing slow evaluations", "One that mostly waits may look like a hang.")
BUILD_LOCKS = Capability("Seeing stale build locks", "A wait for one is an unexplained hang.")
NAN_ORIGIN = Capability("The search for a NaN's origin", "The operation that made it is not named.")
NATIVE_CRASHES = Capability("Placing native crashes", "Only the signal is named.")
BAD_INDICES = Capability("The search for a bad index", "On a GPU, the index is not named.")

# Settings.
ARGPARSE = Capability("Reading argparse's options", _NO_OPTIONS)
HF_PARSER = Capability("Reading HfArgumentParser's config", _NO_OPTIONS)
CLICK = Capability("Reading click's options", _NO_OPTIONS)
HYDRA = Capability("Reading Hydra's settings", _NO_OPTIONS)
OMEGACONF = Capability("Reading OmegaConf's settings", _NO_OPTIONS)
TYRO = Capability("Reading tyro's options", _NO_OPTIONS)
FIRE = Capability("Reading fire's options", _NO_OPTIONS)
TRAINER_SETTINGS = Capability("Changing TrainingArguments", _NO_REMEDY)
LIGHTNING_SETTINGS = Capability("Changing Lightning's precision", _NO_REMEDY)
FABRIC_SETTINGS = Capability("Changing Fabric's precision", _NO_REMEDY)
ACCELERATE_SETTINGS = Capability("Changing Accelerator's precision", _NO_REMEDY)
DEEPSPEED_SETTINGS = Capability("Changing DeepSpeed's config", _NO_REMEDY)

# Other changes to the job.
CASTS = Capability("Replacing a hard-coded precision", _NO_REMEDY)
PADDING = Capability("Changing the padding side", _NO_REMEDY)
BATCH_PADDING = Capability("Reading the batches' padding", "Only the tokenizer shows its side.")
SKIP_STEPS = Capability("Skipping steps", _NO_REMEDY, needs=STEPS)
SKIPPED_SAMPLES = Capability("Naming skipped samples", "Only the step is named.", needs=LOADERS)
UNUSED_PARAMETERS = Capability("Setting find_unused_parameters", _NO_REMEDY)
FULL_LOAD = Capability("Loading the job's own objects", "`weights_only` may refuse a resume.")
SHUTDOWN = Capability("Waiting for saves", "torchrun may kill a worker that saves after a signal.")
NODE_ORDER = Capability("Keeping the nodes' order", "Nodes on one host may swap their ranks.")
BUCKETS = Capability("Keeping DDP's buckets", "With three ranks or a hook, a resume may differ.")
STANDBY = Capability("The standby", "Each restart imports its libraries again.")
SPARES = Capability("Keeping spares warm", "After a replacement, each node imports its libraries.")
WANDB = Capability("Continuing W&B runs", "Each attempt starts a run of its own.")
MLFLOW = Capability("Continuing MLflow runs", "Each attempt starts a run of its own.")

# Frameworks.
DEEPSPEED_STEPS = Capability(
    "Reading DeepSpeed's loss scale", "Its skipped updates are not seen.", needs=STEPS
)
MEGATRON_STEPS = Capability(
    "Reading Megatron's loss scale", "Its skipped updates are not seen.", needs=STEPS
)
_NOT_HANDED = "The job resumes only through a setting of its own."
TRAINER_RESUME = Capability("Resuming Trainer", _NOT_HANDED)
TRAINER_REPAIRS = Capability(
    "Repairing Trainer's resume", "A resume may fail after a remedy, or with a wrapped adapter."
)
LIGHTNING_RESUME = Capability("Resuming Lightning", _NOT_HANDED)
BEST_SCORE = Capability("Keeping ModelCheckpoint's best score", "A resume forgets it.")
COMPOSER_RESUME = Capability("Resuming Composer", _NOT_HANDED)

# Rescue: torch's part of it, and each loop's.
RESCUE = Capability("Rescue", _OWN_SAVES, needs=STEPS)
SNAPSHOTS = Capability("Snapshots", _OWN_SAVES, needs=RESCUE)
BACKGROUND_COPY = Capability(
    "Copying in the background", "The job pauses for all of a timed snapshot.", needs=SNAPSHOTS
)
TRAINER_STEPS = Capability(
    "Rescue", f"{_OWN_SAVES} A resume may pass an early stop.", needs=TRAINER_RESUME
)
TRAINER_RESCUE = Capability("Rescue", _OWN_SAVES, needs=TRAINER_STEPS)
LIGHTNING_RESCUE = Capability(
    "Rescue", f"{_OWN_SAVES} A resume lacks the random state.", needs=LIGHTNING_RESUME
)
_NO_EXTRA = "It gets no timed snapshots, and its checkpoints no extra state."
TRAINER_SNAPSHOTS = Capability("Following Trainer's loop", _NO_EXTRA, needs=TRAINER_RESCUE)
LIGHTNING_SNAPSHOTS = Capability("Following Lightning's loop", _NO_EXTRA, needs=LIGHTNING_RESCUE)
COMPOSER_RESCUE = Capability("Rescue", _OWN_SAVES, needs=COMPOSER_RESUME)
SUBPROCESS_RESCUE = Capability(
    "Rescue of the ranks that Lightning starts", "Rank 0 ends them all once one has died."
)
NCCL_WAIT = Capability("Rescue after an NCCL error", "NCCL may end a rank before it has saved.")
