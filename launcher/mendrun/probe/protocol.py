"""Every message between the probe and the supervisor, in both directions.

They travel in three ways:

- Messages and commands are JSON lines on a socket, one connection for each process.
- Steps are too frequent for that. They are fixed-size records in one FIFO.
- Ledger entries must outlive the supervisor. Each process appends them to one file.

Steps in messages are counted from the start of the attempt, separately for each model.
"""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Union, get_args

VARIABLE = "MENDRUN_PROBE"  # names the private folder that holds SOCKET and FIFO
BOOT = "MENDRUN_PROBE_BOOT"  # the folder that mendrun.pth puts on sys.path
STANDBY = "MENDRUN_STANDBY"  # set where the script must not start before it is released
PRESTARTED = "MENDRUN_PRESTARTED"  # the pipe on which such a worker gets its rank from torchrun
HEAD_START = "MENDRUN_HEAD_START"  # set for a torchrun that starts before mendrun is ready
SOCKET = "events"
FIFO = "steps"
INTERRUPT_QUESTION = 23  # SIGURG, which a process with no handler for it ignores
IN_SCRIPT = "script"  # the answers to it, each given by creating its `interrupt_file`
IN_DEBUGGER = "debugger"
ENDING = "ending"  # a file beside them, once mendrun has had a signal that ends the run
# Makes faulthandler write a stack without the GIL. Sent only to a process about to be killed.
STACK_SIGNAL = 61
# The signals at which a process writes its `crash_file`, by faulthandler's first word for each.
FATAL_SIGNALS = {
    "Segmentation": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus": "SIGBUS",
    "Illegal": "SIGILL",
    "Floating": "SIGFPE",
}

TRAIL_STEPS = 3  # that are recorded after a save, and at the start of a training

Value = Union[str, int, float, bool, None]  # noqa: UP007  (the job's Python may be 3.9)


# Parts of messages.


class Dtypes(NamedTuple):
    """The precisions in use, each as fp16, bf16 or fp32."""

    weights: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    autocast: tuple[str, ...] = ()
    graph: tuple[str, ...] = ()
    hidden_scale: bool = False  # the loss is multiplied by a scale that the probe cannot read


class Setup(NamedTuple):
    """How a process is set up to train, at its first update or at its crash."""

    rank: int | None = None
    dtypes: Dtypes | None = None
    batch_sizes: tuple[int, ...] = ()
    loader_workers: int = 0
    padding_sides: tuple[str, ...] = ()
    flips_padding: bool = False
    batch_sides: tuple[str, ...] = ()  # the padding of what reached the model, if it was watched
    padded_files: tuple[str, ...] = ()  # those that it loaded, with data that is padded alike
    lr_scaled: bool | None = None
    finds_unused: bool | None = None  # None if no DistributedDataParallel was made
    allocator_variables: Mapping[str, str] = {}
    modules: tuple[str, ...] = ()  # the classes of those that were running, and of a trainer's loss
    # These two are looked for only after the micro-batch was made smaller.
    compares_samples: bool = False  # its loss does, across the micro-batch
    has_batch_norm: bool = False


class Fingerprint(NamedTuple):
    """One optimizer's weights on one rank, in a form that is small and can be compared."""

    optimizer: int  # numbered as the process created them
    shapes: str  # a digest of its parameters' shapes
    dtypes: str
    checksum: str  # of every bit of every weight
    values: tuple[float, ...]  # spread over all of its parameters
    leading: tuple[float, ...]  # the few values that state.json of version 0.1.0 has
    has_state: bool
    updates: int  # as the optimizer counts them; 0 if it does not
    layout: str = ""  # a digest of which part this rank holds, if torch has split the weights


class Identity(NamedTuple):
    """What can be seen of a training as it begins."""

    calls: str = ""  # a digest of the user's functions that led to it, with their loop variables
    lines: str = ""  # a digest of the source of those calls
    settings: Mapping[str, str] = {}  # its hyperparameters
    weights: str = ""  # a digest of some of the initial ones
    seed: int | None = None  # torch's; None if the script set none
    variables: Mapping[str, int] = {}  # the integers in those functions
    folder: str = ""  # where a framework saves
    is_after_load: bool = False  # the resume point had been read, and may have given any of these
    remedies: tuple[str, ...] = ()  # as in Orders
    layout: str = ""  # as in a Fingerprint


class DataPass(NamedTuple):
    """How far a pass over a DataLoader has come."""

    first_batch: str  # a digest
    taken: int  # batches
    length: int | None  # None for a stream, or a sampler of the job's own
    is_shuffled: bool

    @property
    def is_midway(self) -> bool:
        return self.length is not None and self.taken < self.length


class LoopStart(NamedTuple):
    """Where the training loop is, as a value of the setting that it starts at."""

    setting: str
    value: int  # of the first epoch that is not over
    is_midway: bool = False  # that epoch has begun


class ParserOption(NamedTuple):
    """One option of the script's argument parser."""

    flags: tuple[str, ...]
    # "joined" is only read as --name=value, and "override" as name=value.
    kind: Literal["value", "switch", "boolean", "truthy", "joined", "override"]
    default: Value
    choices: tuple[str, ...]


class CodeLocation(NamedTuple):
    """Where in the model and in the code something happened."""

    module: str | None = None
    line: str | None = None  # the user's, as path:number
    library_line: str | None = None


class Collective(NamedTuple):
    """One call of a collective, as torch's flight recorder has it."""

    group: str
    number: int  # in its group; every member must make the same call under each number
    operation: str
    elements: int
    line: str  # the user's, as path:number
    is_pending: bool
    is_usual: bool = False  # this rank has finished the same call from that line before


# From the probe.


class Hello(NamedTuple):
    """A process has started, and waits for its Orders."""

    pid: int
    parent: int
    program: str
    args: tuple[str, ...]
    cwd: str
    env: Mapping[str, str]
    path: tuple[str, ...] = ()  # where it finds its packages


class Answering(NamedTuple):
    """This second connection takes the commands that must not wait for the main thread."""

    pid: int


class Stack(NamedTuple):
    """The answer to DumpStack."""

    frames: tuple[str, ...]
    work: int = 0  # changes whenever a batch is loaded or a model is called
    lock: str | None = None  # the extension build lock that the process waits for
    collectives: tuple[Collective, ...] = ()  # its last ones, once they no longer change
    waits_for_gpu: bool = False  # whose stream is held up by one of them


class Flushed(NamedTuple):
    """The answer to FlushOutput."""


class Imported(NamedTuple):
    """What a worker imported, for the standby. As one string it takes little memory."""

    recipe: str


class Parked(NamedTuple):
    """A standby worker has imported its libraries, and waits for its Orders."""

    # Of one that has no rank yet.
    random_state: tuple[int, ...] = ()  # Python's, from which a library may have drawn
    has_read_rank: bool = False  # the one that it was given for its imports


class CannotPark(NamedTuple):
    """A standby process could differ from a cold start, and exits."""

    reason: str


class HookFailed(NamedTuple):
    """One of the probe's hooks raised, and was removed."""

    hook: str
    error: str


class CapabilityOff(NamedTuple):
    """A library lacks a name that the probe needs for one of its capabilities."""

    capability: str
    library: str
    version: str
    name: str

    @property
    def text(self) -> str:
        release = ".".join(self.version.split(".")[:2])
        return f"{self.capability} is off: {self.library} {release} has no `{self.name}`."


class Changed(NamedTuple):
    """The probe changed a value inside the process."""

    what: str
    old: Value
    new: Value


class ParserOptions(NamedTuple):
    """The options that the script accepts."""

    options: tuple[ParserOption, ...]
    in_config: bool = False  # it reads them from a config file, and not from flags


class ArgumentsRejected(NamedTuple):
    """The script's parser refused its arguments."""

    text: str


class FrameworkSettings(NamedTuple):
    """The settings that reached a framework, by dotted key."""

    source: str
    values: Mapping[str, Value]


class TrainingBegins(NamedTuple):
    """A training is about to make its first update. With an `id`, it waits for its number."""

    id: int | None
    model: int
    identity: Identity
    fingerprints: tuple[Fingerprint, ...] = ()
    by_framework: bool = False  # its loop was just called, and can still be handed a checkpoint


class TrainingEnded(NamedTuple):
    """A training has come to its end, or has been told to stop by the job's own code."""

    model: int
    step: int | None  # as its framework counts; None for a hand-written loop
    hidden_signals: tuple[int, ...] = ()  # which the job cannot have seen, and so did not end it


class ResumedTwice(NamedTuple):
    """Two rounds of a loop over folds or trials have each loaded the resume point."""

    id: int


class QuitAtNan(NamedTuple):
    """The script has left its loop at a non-finite loss, before the backward pass."""

    model: int
    step: int  # its last; any later one shows that this was a search for a learning rate


class Sources(NamedTuple):
    """The user's files that a process has imported or read before its first update."""

    code: tuple[str, ...]
    inputs: tuple[str, ...]


NONE = "None"


class TrailStep(NamedTuple):
    """One step as a resumed job must repeat it. It goes in the ledger; a replay's is also sent."""

    pid: int = 0
    rank: int = 0
    time: float = 0.0
    model: int = 0
    step: int = 0
    is_write: bool = False  # it is no step, but the state at a write after that one
    is_partial: bool = False  # the step never ended
    on_gpu: bool = False
    draws_in_step: bool = False  # random numbers, between its first two micro-batches
    remedies: tuple[str, ...] = ()
    inputs: Mapping[str, str] = {}  # digests of the first micro-batch's tensors
    first_sample: Mapping[str, str] = {}  # of their first rows, which a smaller one has too
    losses: tuple[float, ...] = ()  # one for each micro-batch
    gradients: tuple[float, ...] = ()  # a sample
    rates: tuple[float, ...] = ()
    schedulers: str = ""  # their state, which only the probe reads
    scheduler_classes: tuple[str, ...] = ()
    schedule: str = ""  # in a replay: how they differ from the recorded ones
    lost: str = ""  # in a replay: what the resume is known to have lost
    random: Mapping[str, str] = {}  # digests of the generators' states
    generators_at_start: Mapping[str, str] = {}  # the job's own, as a framework's loop began
    variables: Mapping[str, str] = {}  # by `function:name`: a number, NONE or `[length] digest`
    settings: Mapping[str, str] = {}  # by their description: a number, or `#digest`
    steering: tuple[str, ...] = ()  # in a replay: changed ones by which the job decides
    copies: Mapping[str, str] = {}  # digests of other sets of weights, such as an EMA
    needed_later: tuple[str, ...] = ()  # those of the copies that the job will load or return
    tensors: Mapping[str, str] = {}  # digests of the job's other tensors
    tensor_sizes: Mapping[str, float] = {}  # the mean size of those that are on a GPU
    iterators: Mapping[str, str] = {}  # digests of the positions of those in its variables
    passes: tuple[str, ...] = ()  # the open ones over DataLoaders: a digest, and the batches taken
    slow_passes: tuple[str, ...] = ()  # those of them that only some steps draw from
    loop: str = ""  # the outermost hand-written one that it is in
    counters: tuple[str, ...] = ()  # that loop's variables
    bounds: str = ""  # the values that its `range` is made of; empty if they are not all known
    can_leave_early: bool = False
    depth: int = 0  # how many such loops it is in
    data: DataPass | None = None
    # Only for a write.
    weights: str = ""
    drew_at_start: bool = False  # random numbers, between the training's start and step 1


class JoinsGroup(NamedTuple):
    """The process is about to join its process group."""

    world_size: int


class LeavesGroup(NamedTuple):
    """The process destroys its process group while it handles an exception."""

    traceback: str | None  # None once that has returned


class OptimizerCreated(NamedTuple):
    """The process has made its first optimizer."""


class OptimizerReplaced(NamedTuple):
    """A model that has been trained gets a new optimizer, as for its next stage."""

    model: int


class FirstUpdate(NamedTuple):
    """A model's first update is done. With an `id`, the process waits for the Reply."""

    id: int | None
    model: int = 0  # numbered as the run began to train them
    shapes: str = ""
    batches: int = 1
    setup: Setup = Setup()
    fingerprints: tuple[Fingerprint, ...] = ()  # from before the update
    optimizer_loaded: bool = False
    loaded_from: str | None = None  # the file that was read last before the optimizer's state
    beside_earlier: bool = False  # an earlier model's optimizer is still alive
    in_loop: bool = False  # a `for` loop of the script makes the optimizer and trains with it
    loop_start: LoopStart | None = None  # only in a job that is to resume
    weights: str = ""  # from before the update, as a TrailStep has them
    has_saved_weights: bool = False  # each is one that it loaded from the resume point
    is_next_stage: bool = False  # an earlier loop has trained these weights too


class Step(NamedTuple):
    """One update of one model."""

    number: int
    time: float
    loss: float | None  # None where the rank has none, as in a pipeline's first stages
    skipped: bool = False
    scale: float = 0.0
    batches: int = 1
    updated: bool = True  # False for backward passes that no optimizer step followed
    is_read: bool = True  # False while its numbers are on a GPU; it is then reported again
    learns: bool = False  # the loss is not finite, but the gradients are, and are not all zero
    rate: float = math.nan
    model: int = 0


class StepTime(NamedTuple):
    """Where the seconds of one step went. What is left over went to the script's own code."""

    seconds: float
    loading: float = 0.0  # in a DataLoader
    leading: float = 0.0  # in the script, before the first forward pass
    passes: float = 0.0  # forward and backward, without their waiting
    waiting: float = 0.0  # for other ranks
    queued: float = 0.0  # for a free core, during any of these
    running: float = 0.0  # on a core
    size: int = 0  # the elements that it loaded and gave to the model; 0 if none was seen


class FetchTime(NamedTuple):
    """How long a worker of this process's DataLoader took over one batch."""

    seconds: float
    queued: float = 0.0
    running: float = 0.0


class Peers(NamedTuple):
    """Which ranks do the same work as this one."""

    group: str = ""  # a digest of its data-parallel group's ranks, where a wrapper shows them
    is_stage: bool = False  # it sends to single ranks, as a pipeline's stage does
    cores: str = ""  # a digest of its host and of the cores that it may use
    has_workers: bool = False  # they prepare its batches


class ReplicaWeights(NamedTuple):
    """The weights that one DistributedDataParallel keeps equal, in order."""

    replica: str  # the same on every rank of its group
    names: tuple[str, ...]


class ReplicaChecksums(NamedTuple):
    """Those weights, at a moment that all ranks of the group count alike."""

    replica: str
    moment: tuple[int, int]  # its updates so far, with a gradient sync and without one
    step: int
    checksums: str  # CHECKSUM_DIGITS for each weight; empty if the ranks may differ by design
    was_synced: bool = True  # the last update


CHECKSUM_DIGITS = 4


class TrackerRun(NamedTuple):
    """The script has started a run in an experiment tracker."""

    tracker: str
    process: str  # its program and its rank
    label: str  # a digest of the name that the script gave it, if any
    id: str
    state: str = "open"  # or "finished", once the script has ended it and gone on


class NonfiniteWeights(NamedTuple):
    """A model's live weights or buffers hold NaN or +inf."""

    model: int
    step: int
    at_save: bool = True  # or else after a few bad losses, when the script may yet roll back


class FinalWeights(NamedTuple):
    """A full check of an optimizer's weights, when it is dropped or the process exits."""

    model: int
    step: int
    finite: bool


class LabelsMasked(NamedTuple):
    """Every label of a batch was the ignored one."""

    step: int
    ignored: int


class NanOrigin(NamedTuple):
    """The operation that made a NaN or an infinity."""

    step: int
    operation: str
    made: Literal["NaN", "inf", "received NaN"]
    location: CodeLocation
    from_inf: bool = False
    overflow: Any = None  # the NanOrigin of that infinity, unless the script wrote it itself
    from_nothing: bool = False  # it is the mean of an empty tensor
    in_weights: bool = False  # a weight is where it was received from
    left_padded: bool = False  # so are the batches, in a job that was not seen to generate


class BadIndex(NamedTuple):
    """An index outside an embedding table or a model's classes."""

    step: int
    value: int
    size: int
    in_table: bool
    location: CodeLocation
    token: str | None = None
    tokenizer_size: int = 0


class LoaderWorkers(NamedTuple):
    """The most workers that any data loader has so far."""

    workers: int


class EmptyPass(NamedTuple):
    """A pass over a data loader gave no batch, before the first step."""

    loader: int
    full_batch: int | None  # the batch size, if it drops a smaller last one
    batches: int  # from all loaders so far


class AboutToWrite(NamedTuple):
    """A resumed job is about to write a path, and waits for the Reply."""

    id: int
    path: str
    counters: Mapping[str, int]  # the step and epoch numbers in what it saves


class SaveFinished(NamedTuple):
    """Training has gone on after a save. The Reply says that the save is held."""

    id: int


class SentSignal(NamedTuple):
    """The script is signalling another process, perhaps to end a helper of its own."""

    pid: int


class Reaped(NamedTuple):
    """The launcher has taken a worker's exit status, which mendrun can then no longer read."""

    pid: int
    status: int


class BucketOrder(NamedTuple):
    """The order in which a DDP model's gradients came in its first step."""

    model: str  # a digest of its weights' shapes
    order: tuple[int, ...]


class SkippedUpdate(NamedTuple):
    """A step's update was made a no-op, by a remedy."""

    model: int
    step: int
    is_nonfinite: bool  # or else the step was named in the Orders
    samples: tuple[str, ...] = ()  # the data set's indices for it, where they are known
    is_source: bool = False  # this rank's own loss was not finite
    took_effect: bool = True
    is_partial: bool = False  # other parts of the model may have been updated


class Rescuable(NamedTuple):
    """A training loop has loaded its state and begins. It can be made to save."""

    framework: str
    resume_parameter: str
    rank: int
    world_size: int
    is_replicated: bool  # this rank holds the whole state
    folder: str  # where the framework puts its checkpoints
    size: int  # of a checkpoint, roughly
    snapshots_of: str = ""  # names a hand-written loop, whose checkpoints are snapshots


class NoSnapshots(NamedTuple):
    """The process trains, and no snapshot can be taken of its loop."""

    obstacle: str
    only_in_mid_step: bool = False  # at an agreed head one can; "" then withdraws the obstacle


class TakesSnapshots(NamedTuple):
    """Says whether timed snapshots can now be taken of a framework's loop."""

    is_ready: bool
    size: int = 0  # of one, roughly
    obstacle: str = ""


class FollowsSnapshot(NamedTuple):
    """A framework's loop goes on from a snapshot or an extra state, and not by its own resume."""

    has_arrived: bool = False


class SnapshotRefused(NamedTuple):
    """The snapshot cannot be restored. The process waits to be ended."""

    id: int
    reason: str


class KeepFile(NamedTuple):
    """Code that runs again on the way to a snapshot is about to replace this. It waits."""

    id: int
    path: str


class FilesPutBack(NamedTuple):
    """The process has come to its snapshot, and each KeepFile has its old contents again."""


class ListFiles(NamedTuple):
    """Asks which files the job has written in this folder and below it."""

    id: int
    folder: str


class LoopEnded(NamedTuple):
    """That loop has returned or raised. Until it `is_gone`, its last state can still be saved."""

    is_gone: bool = False


class SavingCallback(NamedTuple):
    """A callback has added a file to one of the job's own checkpoints."""

    name: str


class GotSignal(NamedTuple):
    """A signal that would end the rank is put off until EndRescue."""

    number: int


class WaitsToEnd(NamedTuple):
    """The rank is about to end abnormally, and waits for EndRescue."""


class Offered(NamedTuple):
    """The answer to AskOffer."""

    id: int
    step: int = 0  # the last that it has finished
    step_end: int = 0  # the next at which it can save, counted from the start of its loop
    error: str = ""  # a digest of where its exception was raised
    problem: str = ""


class BeganRescue(NamedTuple):
    """The rank has come to the agreed step."""

    id: int


class Rescued(NamedTuple):
    """The answer to WriteRescue."""

    id: int
    name: str = ""  # of the checkpoint, in the folder
    model: int = 0
    step: int = 0
    files: tuple[str, ...] = ()  # the paths that this rank wrote
    fingerprints: tuple[Fingerprint, ...] = ()
    seconds: float = 0.0  # that it took from the job
    leaves_out: str = ""  # work of that step that a resumed run will not do
    is_step_over: bool = True  # or else its callbacks had not all returned
    without_random: tuple[int, ...] = ()  # the ranks whose random state was lost
    uncalled: tuple[str, ...] = ()  # the job's callbacks that its own saves call
    has_own_statistics: bool = False  # BatchNorm's, where the job would have gone on with rank 0's
    forgets: str = ""  # state of the job's that the checkpoint lacks
    repeated_steps: int = 0  # of the training before a snapshot's loop, which a resume runs again
    problem: str = ""


class Crashed(NamedTuple):
    """An exception ends the process."""

    traceback: str
    setup: Setup = Setup()
    asked: str = ""  # the library whose object lacked an attribute or refused an argument


class Exiting(NamedTuple):
    """The interpreter is shutting down."""


class Gone(NamedTuple):
    """The connection has closed. The supervisor's end makes this one."""

    status: int | None = None  # negative for a signal; None if it is not known


Message = Union[  # noqa: UP007
    StepTime, FetchTime, Peers, ReplicaWeights, ReplicaChecksums, TrackerRun,
    Hello, Answering, Stack, Flushed, Imported, Parked, CannotPark, HookFailed, Changed,
    ParserOptions, ArgumentsRejected, FrameworkSettings, TrainingBegins, OptimizerCreated,
    OptimizerReplaced, FirstUpdate, Step, NonfiniteWeights, FinalWeights, LabelsMasked, NanOrigin,
    BadIndex, LoaderWorkers, EmptyPass, AboutToWrite, SaveFinished, SentSignal, Crashed, Exiting,
    Gone, JoinsGroup, LeavesGroup, CapabilityOff,
    SkippedUpdate, Rescuable, LoopEnded, GotSignal, WaitsToEnd, Offered, BeganRescue, Rescued,
    SavingCallback, TrainingEnded, QuitAtNan, ResumedTwice, Sources, TrailStep, NoSnapshots,
    SnapshotRefused, TakesSnapshots, FollowsSnapshot, Reaped, BucketOrder, KeepFile, FilesPutBack,
    ListFiles,
]  # fmt: skip


# From the supervisor.


class ResumeOrder(NamedTuple):
    """The checkpoint that the attempt is to resume from."""

    path: str
    in_process: bool  # the probe hands it to the framework's training loop
    # The files that this run wrote and verified, each with its size and modification time.
    verified: Mapping[str, tuple[int, int]] = {}
    is_snapshot: bool = False
    is_forced: bool = False  # its user wants it used even if the job then differs


class Orders(NamedTuple):
    """The answer to Hello: what to change in this process, and what to watch."""

    off: bool = False
    ledger: str = ""
    held_markers: str = ""
    record_imports: bool = False
    tracker_runs: tuple[TrackerRun, ...] = ()  # those of earlier attempts, to be continued
    prove: bool = False  # wait at the first update until the supervisor has checked it
    seed: int = 0  # for the generators that the script does not seed
    remedies: tuple[str, ...] = ()  # those in force, each as `aspect=digest`
    random_states: str = ""  # a folder, for those that go with a framework's own saves
    micro_batch: int = 0  # its size, if a remedy has made it smaller
    args: tuple[str, ...] | None = None
    env: Mapping[str, str | None] = {}
    settings: Mapping[str, Mapping[str, Value]] = {}  # by framework and dotted key
    resume: ResumeOrder | None = None
    investigate: str | None = None
    investigated_steps: tuple[int, int] = (0, 0)
    precision: tuple[str, str] | None = None  # old and new
    padding_side: str | None = None
    loader_workers: int | None = None
    lr_scale: float | None = None
    find_unused_parameters: bool = False
    skipped_steps: tuple[int, ...] = ()
    skipped_model: int = 0
    nonfinite_skips: int = 0  # how many more non-finite updates it may drop
    drops_nonfinite: bool = False  # even with none left, since another node's ranks may vote
    rescue_signals: tuple[int, ...] | None = None  # those to put off; None if rescue is off
    snapshots: bool = False  # hand-written loops are followed
    node_order: int = 0  # for a launcher: stands for its pid among the nodes of its host
    node_rank: int | None = None  # for a launcher: its place among all nodes, if that is settled
    bucket_orders: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    framework_rescues: bool = True  # or else the program is known not to load its checkpoints


class Park(NamedTuple):
    """The answer to a standby worker's Hello: import these libraries, and wait."""

    recipe: str
    seed: int = 0
    snapshots: bool = False  # a library may hold the training loop


class Prestart(NamedTuple):
    """The answer to a held torchrun's Hello: start these workers before the rendezvous."""

    program: tuple[str, ...]  # what follows `python -u`
    args: tuple[str, ...]
    variables: tuple[dict[str, str], ...]  # as torchrun is expected to set them, by local rank


class Release(NamedTuple):
    """Has that torchrun go on with these arguments. It and its workers then say Hello again."""

    args: tuple[str, ...]
    seeds: tuple[int, ...]  # by local rank
    random_states: tuple[tuple[int, ...], ...]


class Reply(NamedTuple):
    """Lets the process go on. It repeats the id of the message that it answers."""

    id: int
    is_settled: bool = False  # after AboutToWrite: there is no need to ask again
    # After TrainingBegins.
    training: int | None = None  # its number in the run
    resumes: bool = False  # the resume point is its own
    ends_at: int | None = None  # the framework's step at which it had ended before
    # After FirstUpdate.
    schedulers: str = ""  # as they were recorded for this step
    schedulers_may_lag: bool = False  # or rather at the save, perhaps before their step
    variables: Mapping[str, str] = {}  # as they were recorded
    files: tuple[str, ...] = ()  # after ListFiles


class DumpStack(NamedTuple):
    """Asks for the main thread's Stack."""


class FlushOutput(NamedTuple):
    """Asks for buffered output, before the process is killed."""


class AskOffer(NamedTuple):
    """Asks at which step the rank can save. Until EndRescue, it does not go past that unbidden."""

    id: int
    at_once: bool  # the state that it has now, and not that of a step to come


class WriteRescue(NamedTuple):
    """Has the rank write its checkpoint."""

    id: int
    folder: str
    step_end: int
    is_alone: bool
    callbacks: tuple[str, ...] = ()  # to call too, by their classes' names
    goes_on: bool = False  # the job trains on afterwards
    is_snapshot: bool = False  # also of a framework's loop


class EndRescue(NamedTuple):
    """Lets the rank go on."""

    may_end: bool  # a deferred signal, or its exception, now takes effect


class SignalSent(NamedTuple):
    """Follows a signal, since no Python handler runs while a rank waits for its GPU."""

    number: int


RescueCommand = Union[AskOffer, WriteRescue, EndRescue, SignalSent]  # noqa: UP007
Command = Union[  # noqa: UP007
    Orders, Park, Prestart, Release, Reply, DumpStack, FlushOutput, RescueCommand
]


# In the ledger.

FileAction = Literal[
    "tensors",  # written by torch.save or safetensors, or under a name that they use
    "saving",  # such a call is under way, from any thread
    "saved",  # and has returned
    "trains",  # it has gone on with its training, so the save with this path is complete
    "data",  # one bare tensor, which is no model's state
    "write",  # any other file that is written from its start
    "copy",
    "log",  # created in order to append to it
    "symlink",
    "mkdir",
    "folder",  # mkdir of a folder that was there already
    "rename",  # `path` becomes `other`
    "remove",
    "read",
    "unreadable",  # loading it raised the error in `other`
]


class FileEvent(NamedTuple):
    """A process of the job is about to do something to a path."""

    action: FileAction
    pid: int
    updates: int  # of all its models so far; one save's files have the same number
    time: float
    background: bool  # by another thread than the main one, or by a forked child
    path: str
    other: str = ""


class Snapshot(NamedTuple):
    """A process is saving a model, or has just saved it."""

    pid: int
    updates: int
    time: float
    rank: int = 0
    model: int = 0
    step: int = 0
    took_state: bool = True  # it called `state_dict`
    fingerprints: tuple[Fingerprint, ...] = ()
    counters: Mapping[str, int] = {}
    loop_start: LoopStart | None = None


LedgerEntry = Union[FileEvent, Snapshot, TrailStep]  # noqa: UP007


# Encoding.

_PARTS = (Dtypes, Setup, Fingerprint, LoopStart, ParserOption, CodeLocation, ResumeOrder, Snapshot)
_KINDS = {kind.__name__: kind for kind in (*_PARTS, *get_args(Message), *get_args(Command))}
_KINDS.update({kind.__name__: kind for kind in (Collective, Identity, DataPass)})
_KIND_KEY = "=kind"  # no variable's name has a "="

_STEP = struct.Struct("<iiqddddIB")
STEP_BYTES = _STEP.size
HAS_LOSS = 1
SKIPPED = 2
NO_UPDATE = 4
UNREAD = 8
LEARNS = 16
# Takes pid, model, step, time, loss, loss scale, learning rate, micro-batches and flags.
pack_step = _STEP.pack
# A StepTime is a record of the same size. It takes pid, time, its own fields and the flag TIMED.
_STEP_TIME = struct.Struct("<id7fq4xB")
TIMED = 128
FETCHED = 129  # with FETCHED, it holds the fields that a FetchTime has
pack_step_time = _STEP_TIME.pack


def unpack_steps(data: bytes) -> list[tuple[int, Step]]:
    """Returns each step, with the pid that its process believes it has."""
    return [
        (pid, Step(number, time, loss if flags & HAS_LOSS else None, bool(flags & SKIPPED), scale,
                   batches, not flags & NO_UPDATE, not flags & UNREAD, bool(flags & LEARNS), rate,
                   model))
        for pid, model, number, time, loss, scale, rate, batches, flags in _STEP.iter_unpack(data)
        if flags < TIMED
    ]  # fmt: skip


def unpack_step_times(data: bytes) -> list[tuple[float, int, Message]]:
    """Returns the other records among the steps, each with its time and its pid."""
    return [
        (time, pid, StepTime(*own) if flags == TIMED else FetchTime(own[0], own[5], own[6]))
        for pid, time, *own, flags in _STEP_TIME.iter_unpack(data)
        if flags >= TIMED
    ]


def encode(value: object) -> bytes:
    return json.dumps(_plain(value), default=str).encode() + b"\n"


def decode(line: bytes) -> Any:
    """Raises ValueError for a line that is cut short."""
    return _DECODER.decode(line.decode())


def _plain(value: Any) -> Any:
    if hasattr(value, "_fields"):
        fields = {name: _plain(item) for name, item in value._asdict().items()}
        return {_KIND_KEY: type(value).__name__, **fields}
    return [*map(_plain, value)] if isinstance(value, (list, tuple)) else value


def _typed(fields: dict[str, Any]) -> Any:
    if _KIND_KEY not in fields:
        return fields
    kind = _KINDS[fields.pop(_KIND_KEY)]
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()})


_DECODER = json.JSONDecoder(object_hook=_typed)
_quoted = json.encoder.encode_basestring_ascii


def encode_file_event(
    action: str, pid: int, updates: int, time: float, background: bool, path: str, other: str
) -> bytes:
    """Encodes it by hand, since a job may write thousands of files a second.

    The line break comes first too, so that a line torn by a full disk spoils no other.
    """
    head = f'\n["{action}",{pid},{updates},{time:.3f},{background:d}'
    return f"{head},{_quoted(path)},{_quoted(other)}]\n".encode()


def decode_entry(line: bytes) -> LedgerEntry:
    """Raises ValueError or TypeError for a line that is no entry."""
    entry = decode(line)
    return entry if isinstance(entry, (Snapshot, TrailStep)) else FileEvent(*entry)


# Files that both sides know by name.

SNAPSHOT_SHARE = "ranks-of-this-node.json"  # in a snapshot that has only those
# The aspects of remedies after which a snapshot's place in the data no longer holds.
MOVE_THE_POSITION = {
    "batch": "micro-batches",
    "data": "padding",
    "nodes": "nodes",
    "settings": "arguments",
}
LOOP_HAS_ENDED = "its training loop has ended"
CHANGED_MEANWHILE = "its state changed while it was copied"
SNAPSHOT_NAME = "snapshot"  # of its folder
SNAPSHOT_VERSION = 1
MOST_RANK_FILE_BYTES = 2**23  # of a `random_file`
_TENSOR_SUFFIXES = {"pt", "pth", "ckpt", "bin", "safetensors", "distcp", "metadata", "pkl"}


def has_tensor_suffix(path: str) -> bool:
    """Tells whether any suffix is one for tensors, as in `model.pth.tar` and `last.pt.tmp`."""
    return not _TENSOR_SUFFIXES.isdisjoint(path.rpartition(os.sep)[2].split(".")[1:])


def interrupt_file(folder: str, pid: int, answer: str) -> str:
    return os.path.join(folder, f"interrupt-{pid}-{answer}")


def stack_file(folder: str, pid: int) -> str:
    return os.path.join(folder, f"stack-{pid}")


def crash_file(folder: str, pid: int) -> str:
    return os.path.join(folder, f"crash-{pid}")


def changed_aspects(then: Iterable[str], now: Iterable[str]) -> frozenset[str]:
    """Name the aspects in which two sets of `Orders.remedies` differ."""
    return frozenset(mark.partition("=")[0] for mark in set(then).symmetric_difference(now))


def random_file(folder: str, rank: int | str) -> str:
    return os.path.join(folder, f"random-{rank}")


def snapshot_files(rank: int) -> tuple[str, str]:
    """Names the two files of a rank's part: its variables, and its tensors."""
    return f"rank-{rank}.json", f"rank-{rank}.pt"


def held_marker(folder: str, stat: os.stat_result) -> str:
    """Names the file whose existence says that mendrun holds a hard link to this inode."""
    return os.path.join(folder, f"{stat.st_dev}-{stat.st_ino}")


def linked_marker(folder: str, stat: os.stat_result) -> str:
    """Names the one that says that mendrun has linked it into a new output folder of the job's."""
    return f"{held_marker(folder, stat)}-{stat.st_mtime_ns}"
