"""Lists the names in other libraries that the probe wraps or leans on, and what each is for.

A row is checked when the job imports its module, and `patcher.py` installs it then. The rows with
a name here are the ones that the probe passes to `wrap` or `use`. The others are private names that
it reads in place. Run `make docs` after a change.
"""

from __future__ import annotations

import os
from typing import Literal, NamedTuple

from . import capabilities as can
from .capabilities import Capability

Kind = Literal["wrapped", "used", "field"]  # a field is set on an object, and not on its class


class Library(NamedTuple):
    """A library as its users call it, and the distribution of each package that it comes as."""

    name: str
    distributions: dict[str, str]


class Patch(NamedTuple):
    """One name that one capability needs."""

    library: Library
    module: str  # inside the library's package; the row is installed once this is imported
    attribute: str  # a dotted path from that module
    capability: Capability
    kind: Kind
    optional: str  # why a supported release may lack it; nothing is then turned off
    is_module_optional: bool  # only some supported releases have the module

    @property
    def name(self) -> str:
        return self.attribute.rpartition(".")[2]

    def module_in(self, package: str) -> str:
        return ".".join(filter(None, (package, self.module)))


def module_file(folder: str, module: str) -> str | None:
    """Finds a module's source in its package's folder, without importing anything."""
    path = os.path.join(folder, *module.split("."))
    return next(filter(os.path.isfile, (os.path.join(path, "__init__.py"), f"{path}.py")), None)


PATCHES: list[Patch] = []


class _Rows:
    """Adds rows for one module to PATCHES."""

    def __init__(self, library: Library, module: str = "", is_optional: bool = False) -> None:
        self._library = library
        self._module = module
        self._is_optional = is_optional

    def _add(self, kind: Kind, attribute: str, capability: Capability, optional: str) -> Patch:
        row = Patch(
            library=self._library,
            module=self._module,
            attribute=attribute,
            capability=capability,
            kind=kind,
            optional=optional,
            is_module_optional=self._is_optional,
        )
        PATCHES.append(row)
        return row

    def wrapped(self, attribute: str, capability: Capability, optional: str = "") -> Patch:
        return self._add("wrapped", attribute, capability, optional)

    def all_wrapped(
        self, attributes: str, capability: Capability, optional: str = ""
    ) -> list[Patch]:
        return [self.wrapped(each, capability, optional) for each in attributes.split()]

    def used(self, attribute: str, capability: Capability, optional: str = "") -> Patch:
        return self._add("used", attribute, capability, optional)

    def fields(self, owner: str, names: str, capability: Capability, optional: str = "") -> None:
        for name in names.split():
            self._add("field", f"{owner}.{name}", capability, optional)


def _library(name: str, package: str = "", distribution: str = "") -> Library:
    package = package or name.lower()
    return Library(name, {package: distribution or package})


_SOME_RELEASES = "only in some releases"
_CUDA_BUILDS = "only in builds for GPUs"
_HAS_FALLBACK = "the probe has another way"

# Python.

PYTHON = Library("Python", {"": ""})
_in = _Rows(PYTHON, "argparse")
PARSE_ARGUMENTS = _in.wrapped("ArgumentParser.parse_known_args", can.ARGPARSE)
REJECT_ARGUMENTS = _in.wrapped("ArgumentParser.error", can.ARGPARSE)
_in.fields("ArgumentParser", "_actions", can.ARGPARSE)
_in = _Rows(PYTHON, "sys")
EXIT_AT_NAN = _in.wrapped("exit", can.NAN_TESTS)
EXIT_AFTER_LOOP = _in.wrapped("exit", can.RESCUE)
EXCEPTHOOK = _in.wrapped("excepthook", can.RESCUE)
MODULE_CODE = _Rows(PYTHON, "importlib.machinery").wrapped(
    "SourceFileLoader.get_code", can.SNAPSHOTS
)
_in = _Rows(PYTHON, "runpy")
RUN_MAIN = _in.used(
    "_run_module_as_main", can.SNAPSHOTS, "without it, the script's own loops are not followed"
)
RUN_PATH = _in.wrapped(
    "_get_code_from_file",
    can.SNAPSHOTS,
    "without it, a script that `run_path` runs is not followed",
)
FAULT_HANDLER = _Rows(PYTHON, "faulthandler").all_wrapped("enable disable", can.NATIVE_CRASHES)
DATA_LOADS = [_Rows(PYTHON, each).wrapped("load", can.BATCH_PADDING) for each in ("json", "pickle")]

# torch: steps, weights and data.

TORCH = _library("torch")
_in = _torch = _Rows(TORCH)
_MODULES = "nn.modules.module"
_DDP = "nn.parallel.DistributedDataParallel"
_ITERATOR = "utils.data.dataloader._BaseDataLoaderIter"

BACKWARD = _in.wrapped("autograd.backward", can.STEPS)
NEW_OPTIMIZER = _in.wrapped("optim.Optimizer.__init__", can.STEPS)
OPTIMIZER_STATE = _in.wrapped("optim.Optimizer.state_dict", can.STEPS)
LOAD_OPTIMIZER_STATE = _in.wrapped("optim.Optimizer.load_state_dict", can.STEPS)
BEFORE_UPDATES = _in.used("optim.optimizer.register_optimizer_step_pre_hook", can.STEPS)
AFTER_UPDATES = _in.used("optim.optimizer.register_optimizer_step_post_hook", can.STEPS)
GRAPH_TASK = _in.used("_C._current_graph_task_id", can.STEPS, _HAS_FALLBACK)
_in.used("UntypedStorage._new_with_weak_ptr", can.SNAPSHOTS)
_in.used("_C._has_storage", can.STEPS, _HAS_FALLBACK)
_in.used("_C._functorch.is_functorch_wrapped_tensor", can.STEPS, _HAS_FALLBACK)
SCALE_LOSS = _in.wrapped("amp.GradScaler.scale", can.LOSS_SCALER)
SCALER_STEP = _in.wrapped("amp.GradScaler.step", can.LOSS_SCALER)
_in.fields("amp.GradScaler", "_scale", can.LOSS_SCALER)
RUN_BACKWARD = _in.wrapped("autograd.Variable._execution_engine.run_backward", can.ENGINE_STEPS)
ENGINE_OWNER = _in.used("autograd.Variable", can.ENGINE_STEPS)
_in.used("_C._dynamo.eval_frame.set_eval_frame", can.COMPILED_CODE)
NEW_AUTOCAST = _in.wrapped("autocast.__init__", can.DTYPES)
_in.fields("autocast", "_enabled fast_dtype", can.DTYPES)
NEW_PARAMETERS = _in.used(f"{_MODULES}.register_module_parameter_registration_hook", can.DTYPES)
_in.fields("nn.Module", "_parameters", can.DTYPES)
NEW_BUFFERS = _in.used(f"{_MODULES}.register_module_buffer_registration_hook", can.BUFFERS)
_in.fields("nn.Module", "_buffers", can.BUFFERS)
_in.used(f"{_MODULES}.register_module_forward_pre_hook", can.INPUTS)
NAN_TESTS = _in.all_wrapped(
    "isnan isinf isfinite Tensor.isnan Tensor.isinf Tensor.isfinite", can.NAN_TESTS
)
SCALAR_READS = _in.all_wrapped("Tensor.item Tensor.__float__", can.NAN_TESTS)

DDP_MADE = _in.wrapped(f"{_DDP}.__init__", can.BUCKETS)
_in.used("distributed.Reducer._autograd_hook", can.BUCKETS)
_in.used("distributed.Reducer._rebuild_buckets", can.BUCKETS)
_in.used(f"{_DDP}._get_ddp_logging_data", can.BUCKETS)

SKIP_CODE = _Rows(TORCH, "_dynamo").used("eval_frame.skip_code", can.COMPILED_CODE)
COMPILE = _Rows(TORCH, "_dynamo.eval_frame").wrapped("OptimizeContext.__init__", can.INPUTS)
SCALE_SHARDED_LOSS = _Rows(TORCH, "distributed.fsdp.sharded_grad_scaler").wrapped(
    "ShardedGradScaler.scale", can.LOSS_SCALER
)
NEW_SCHEDULERS = _Rows(TORCH, "optim.lr_scheduler").all_wrapped(
    "LRScheduler.__init__ SequentialLR.__init__ ChainedScheduler.__init__"
    " ReduceLROnPlateau.__init__",
    can.SCHEDULES,
)

_in = _Rows(TORCH, "utils.data.dataloader")
NEW_LOADER = _in.wrapped("DataLoader.__init__", can.LOADERS)
START_PASS = _in.wrapped("DataLoader.__iter__", can.LOADERS)
NEXT_BATCH = _in.wrapped("_BaseDataLoaderIter.__next__", can.LOADERS)
NEW_LOADER_ITERATOR = _in.wrapped("_BaseDataLoaderIter.__init__", can.SNAPSHOTS)
_in.fields("_BaseDataLoaderIter", "_base_seed", can.SNAPSHOTS)
_in.fields("_BaseDataLoaderIter", "_num_yielded _index_sampler", can.LOADERS)
RESET_PASS = _in.wrapped("_BaseDataLoaderIter._reset", can.SKIPPED_SAMPLES)
NEXT_INDICES = _in.wrapped("_BaseDataLoaderIter._next_index", can.SKIPPED_SAMPLES)
NEW_FETCHER = _in.wrapped("_DatasetKind.create_fetcher", can.FETCH_TIMES)
FETCH = _in.wrapped("_utils.fetch._BaseDatasetFetcher.fetch", can.FETCH_TIMES)

# torch: saves.

_in = _Rows(TORCH, "serialization")
SAVE = _in.wrapped("save", can.LEDGER)
LOAD = _in.wrapped("load", can.LEDGER)
RESTORE_LOCATION = _in.wrapped("default_restore_location", can.TRAINER_REPAIRS)
_in = _torch
MODULE_STATE = _in.wrapped("nn.Module.state_dict", can.LEDGER)
SAVED_OPTIMIZER_STATE = _in.wrapped("optim.Optimizer.state_dict", can.LEDGER)
MAP_FILE = _in.wrapped("UntypedStorage.from_file", can.MAPPED_READS)
REFUSED_LOAD = _in.wrapped("load", can.FULL_LOAD)

# torch: ranks.

TIMED_BATCH = _in.wrapped(f"{_ITERATOR}.__next__", can.STEP_TIMES)
TIMED_BACKWARD = _in.wrapped("autograd.backward", can.STEP_TIMES)
_in.used("autograd.Variable._execution_engine.queue_callback", can.STEP_TIMES)
TIMED_FORWARDS = [
    _in.wrapped(f"{_DDP}.forward", can.STEP_TIMES),
    _Rows(TORCH, "distributed.fsdp.fully_sharded_data_parallel").wrapped(
        "FullyShardedDataParallel.forward", can.STEP_TIMES
    ),
]
TIMED_WAITS = [_in.wrapped(f"{_DDP}._distributed_broadcast_coalesced", can.STEP_TIMES)]
NEW_REPLICA = _in.wrapped(f"{_DDP}.__init__", can.REPLICAS)
REPLICA_FORWARD = _in.wrapped(f"{_DDP}._pre_forward", can.REPLICAS)
_in.fields(_DDP, "_comm_hooks _join_config require_backward_grad_sync", can.REPLICAS)
_in.used("_C._distributed_c10d._dump_nccl_trace", can.COLLECTIVES, _CUDA_BUILDS)
_in.used("_C._distributed_c10d._dump_fr_trace", can.COLLECTIVES, _SOME_RELEASES)

_in = _Rows(TORCH, "distributed.fsdp._fully_shard._fsdp_state", is_optional=True)
FSDP2_FORWARD = _in.wrapped("FSDPState._root_pre_forward", can.STEP_TIMES)
_in.fields("FSDPState", "_is_root", can.STEP_TIMES)

_in = _Rows(TORCH, "distributed.distributed_c10d")
# NCCL runs collectives on the current stream, with no Work to wait for.
TIMED_WAITS += _in.all_wrapped(
    "Work.wait all_gather all_gather_into_tensor all_reduce all_to_all all_to_all_single barrier"
    " broadcast gather reduce reduce_scatter reduce_scatter_tensor scatter",
    can.STEP_TIMES,
)
POINT_TO_POINT = _in.all_wrapped("send recv isend irecv", can.STEP_TIMES)
EXCHANGED_TENSOR = _in.wrapped("_check_single_tensor", can.REPLICAS)
JOIN_GROUP = _in.wrapped("init_process_group", can.GROUPS)
LEAVE_GROUP = _in.wrapped("destroy_process_group", can.GROUPS)

# torch: rescue.

DESTROY_GROUP = _in.wrapped("destroy_process_group", can.RESCUE)
ABORT_GROUP = _in.wrapped("_abort_process_group", can.RESCUE, _SOME_RELEASES)
_in.used("_world.pg_map", can.RESCUE)
NEW_GROUP = _in.wrapped("_new_process_group_helper", can.NCCL_WAIT)
_in = _torch
SYNC_BUFFERS = _in.wrapped(f"{_DDP}._sync_buffers", can.RESCUE)
WORKER_SIGNALS = _in.wrapped(
    "utils.data._utils.signal_handling._set_worker_signal_handlers", can.RESCUE
)
CAPTURE_GRAPH = _in.wrapped("cuda.CUDAGraph.capture_begin", can.BACKGROUND_COPY)
_in.used("_foreach_copy_", can.RESCUE)
_in.used(f"{_MODULES}.register_module_forward_pre_hook", can.RESCUE)
_in.fields("nn.Module", "_buffers _parameters _non_persistent_buffers_set", can.RESCUE)
_in = _Rows(TORCH, "utils._python_dispatch")
_in.used("TorchDispatchMode", can.RESCUE)

# torch: looking into failures.

_in.used("TorchDispatchMode", can.NAN_ORIGIN)
_in = _torch
FIRST_FORWARD = _in.wrapped("nn.Module._call_impl", can.NAN_ORIGIN)
_in.used("_C._current_autograd_node", can.NAN_ORIGIN)
_in.used("utils._pytree.tree_leaves", can.NAN_ORIGIN)
NEXT_FORWARD = _in.wrapped("nn.Module._call_impl", can.SLOW_FORWARD)
INDEXING = _in.all_wrapped(
    "nn.functional.embedding nn.functional.cross_entropy nn.functional.nll_loss", can.BAD_INDICES
)
EMBEDDING = _in.wrapped("nn.functional.embedding", can.BATCH_PADDING)
DATA_LOADS.append(_in.wrapped("load", can.BATCH_PADDING))
BUILD_LOCK = _Rows(TORCH, "utils.file_baton").wrapped("FileBaton.wait", can.BUILD_LOCKS)

# torch: remedies, the launcher and the standby.

CAST_AUTOCAST = _in.wrapped("autocast.__init__", can.CASTS)
CAST_WEIGHTS = _in.all_wrapped("set_default_dtype nn.Module.to nn.Module.type", can.CASTS)
CAST_PARAMETERS = _in.used(f"{_MODULES}.register_module_parameter_registration_hook", can.CASTS)
NEW_SCALER = _in.wrapped("amp.GradScaler.__init__", can.CASTS)
TENSOR_TO = _in.wrapped("Tensor.to", can.CASTS)
CAST_SHORTHANDS = {
    "fp16": _in.all_wrapped("Tensor.half nn.Module.half", can.CASTS),
    "bf16": _in.all_wrapped("Tensor.bfloat16 nn.Module.bfloat16", can.CASTS),
}
DECIDE_UPDATES = _in.used("optim.optimizer.register_optimizer_step_pre_hook", can.SKIP_STEPS)
STEP_MODULES = _in.used(f"{_MODULES}.register_module_forward_pre_hook", can.SKIP_STEPS)
_in.used("_C._current_graph_task_id", can.SKIP_STEPS)
_in.used("_foreach_copy_", can.SKIP_STEPS)
_in.used("_foreach_norm", can.SKIP_STEPS)
_in.fields("nn.Module", "_buffers _non_persistent_buffers_set", can.SKIP_STEPS)
NEW_DDP = _in.wrapped(f"{_DDP}.__init__", can.UNUSED_PARAMETERS)

_in = _Rows(TORCH, "distributed.fsdp")
FSDP_PRECISIONS = [
    _in.wrapped("MixedPrecision.__init__", can.CASTS),
    _in.wrapped("MixedPrecisionPolicy.__init__", can.CASTS, _SOME_RELEASES),
]
NEW_FLAT_SHARD = _Rows(TORCH, "distributed.fsdp._flat_param").wrapped(
    "FlatParamHandle.__init__", can.SKIP_STEPS
)
_in = _Rows(TORCH, "distributed.elastic.rendezvous.dynamic_rendezvous")
DESCRIBE_NODE = _in.wrapped("_NodeDescGenerator.generate", can.NODE_ORDER)
RENDEZVOUS_DELAY = _in.wrapped("_delay", can.SPARES)
READ_RENDEZVOUS = _in.wrapped("_BackendRendezvousStateHolder.sync", can.SPARES)
_in.fields("_BackendRendezvousStateHolder", "_last_sync_time _settings", can.SPARES)
START_WORKER = _Rows(
    TORCH, "distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"
).wrapped("SubprocessHandler._popen", can.SPARES)
CLOSE_WORKERS = _Rows(TORCH, "distributed.elastic.multiprocessing.api").wrapped(
    "PContext.close", can.SHUTDOWN
)

_in = _Rows(TORCH, "cuda")
LAZY_CUDA_INIT = _in.wrapped("_lazy_init", can.STANDBY)
CUDA_INIT = _in.wrapped("torch._C._cuda_init", can.STANDBY, _CUDA_BUILDS)
SET_DEVICE = _in.wrapped("torch._C._cuda_setDevice", can.STANDBY, _CUDA_BUILDS)
CHANGE_ALLOCATOR = _in.wrapped("torch._C._cuda_changeCurrentAllocator", can.STANDBY, _CUDA_BUILDS)
_in.used("torch._C._cuda_hasPrimaryContext", can.STANDBY, _CUDA_BUILDS)

# safetensors and numpy.

_in = _Rows(_library("safetensors"), "torch")
SAVE_SAFETENSORS = _in.wrapped("save_file", can.SAFETENSORS)
LOAD_SAFETENSORS = _in.wrapped("load_file", can.SAFETENSORS)
DATA_LOADS.append(_in.wrapped("load_file", can.BATCH_PADDING))

_NUMPY = _library("numpy")
DATA_LOADS.append(_Rows(_NUMPY).wrapped("load", can.BATCH_PADDING))
_Rows(_NUMPY, "random").used("mtrand._rand._bit_generator", can.RESCUE)

# transformers and accelerate.

TRANSFORMERS = _library("transformers")
_in = _Rows(TRANSFORMERS, "trainer")
TRAINER_TRAIN = _in.wrapped("Trainer.train", can.TRAINER_RESUME)
TRAINER_BEGIN = _in.wrapped("CallbackHandler.on_train_begin", can.TRAINER_RESUME)
TRAINER_BATCHES = _in.wrapped("Trainer.get_batch_samples", can.TRAINER_RESUME, _SOME_RELEASES)
TRAINER_STEP_END = _in.wrapped("Trainer._maybe_log_save_evaluate", can.TRAINER_STEPS)
TRAINER_ON_SAVE = _in.wrapped("CallbackHandler.on_save", can.TRAINER_RESCUE)
_in.used("Trainer._inner_training_loop", can.TRAINER_SNAPSHOTS)
_in.used("Trainer._save_checkpoint", can.TRAINER_RESCUE)
_in.used("Trainer._save_rng_state", can.TRAINER_RESCUE)
_in.used("Trainer._load_rng_state", can.TRAINER_REPAIRS)
TRAINER_LOAD = _in.wrapped("Trainer._load_from_checkpoint", can.TRAINER_REPAIRS)
TRAINER_LOAD_SCALER = _in.wrapped("Trainer._load_scaler", can.TRAINER_REPAIRS, _SOME_RELEASES)
TRAINER_LOAD_STATE = _in.wrapped("TrainerState.load_from_json", can.TRAINER_REPAIRS)
TRAINING_ARGUMENTS = _Rows(TRANSFORMERS, "training_args").wrapped(
    "TrainingArguments.__post_init__", can.TRAINER_SETTINGS
)
PARSE_CONFIG = _Rows(TRANSFORMERS, "hf_argparser").wrapped(
    "HfArgumentParser.parse_dict", can.HF_PARSER
)
FROM_PRETRAINED = _Rows(TRANSFORMERS, "modeling_utils").wrapped(
    "PreTrainedModel.from_pretrained", can.CASTS
)
GENERATE = _Rows(TRANSFORMERS, "generation.utils").wrapped(
    "GenerationMixin.generate", can.NAN_ORIGIN
)

_in = _Rows(TRANSFORMERS, "tokenization_utils_base")
_TOKENIZER = "PreTrainedTokenizerBase"
SAVE_TOKENIZER = _in.wrapped(f"{_TOKENIZER}.save_pretrained", can.TOKENIZER_FILES)
NEW_TOKENIZER = _in.wrapped(f"{_TOKENIZER}.__init__", can.PADDING)
SET_ON_TOKENIZER = _in.wrapped(f"{_TOKENIZER}.__setattr__", can.PADDING)
TOKENIZE = _in.all_wrapped(f"{_TOKENIZER}.__call__ {_TOKENIZER}.pad", can.PADDING)

NEW_ACCELERATOR = _Rows(_library("accelerate"), "accelerator").wrapped(
    "Accelerator.__init__", can.ACCELERATE_SETTINGS
)

# Lightning.

LIGHTNING = Library(
    "Lightning", {"lightning.pytorch": "lightning", "pytorch_lightning": "pytorch-lightning"}
)
_in = _Rows(LIGHTNING, "trainer.trainer")
_rescue = can.LIGHTNING_RESCUE
NEW_LIGHTNING_TRAINER = _in.wrapped("Trainer.__init__", can.LIGHTNING_SETTINGS)
LIGHTNING_FIT = _in.wrapped("Trainer.fit", can.LIGHTNING_RESUME)
LIGHTNING_STAGE = _in.wrapped("Trainer._run_stage", _rescue)
LIGHTNING_SAVE = _in.wrapped("Trainer.save_checkpoint", _rescue)
LIGHTNING_RESTORE_HANDLERS = _in.wrapped("_SignalConnector.teardown", _rescue)
LIGHTNING_RESTORE_LOOPS = _in.wrapped("_CheckpointConnector.restore_loops", _rescue)
LIGHTNING_RUN = _in.wrapped("_FitLoop.run", _rescue)
LIGHTNING_RUN_START = _in.wrapped("_FitLoop.on_run_start", _rescue)
LIGHTNING_EPOCH_END = _in.wrapped("_FitLoop.on_advance_end", _rescue)
LIGHTNING_EPOCH_START = _in.wrapped("_TrainingEpochLoop.on_run_start", _rescue)
LIGHTNING_BATCH_START = _in.wrapped("Strategy.on_train_batch_start", _rescue)
LIGHTNING_BATCH_END = _in.wrapped("_TrainingEpochLoop.on_advance_end", _rescue)
_in.used("_CheckpointConnector.dump_checkpoint", _rescue)
_in.used("_FitLoop._can_stop_early", _rescue)
_in.used("_TrainingEpochLoop._is_training_done", _rescue)
_in.fields("Trainer", "_checkpoint_connector _logger_connector", _rescue)
_in.fields("_CheckpointConnector", "_loaded_checkpoint", _rescue)
_in.fields("_LoggerConnector", "_callback_metrics", _rescue)
_in.fields("_SignalConnector", "_original_handlers", _rescue)
_in.fields("_FitLoop", "_data_fetcher epoch_progress", _rescue)
_in.fields("_TrainingEpochLoop", "_batches_that_stepped batch_progress scheduler_progress", _rescue)
_in.fields("_FitLoop", "_combined_loader _combined_loader_states_to_load", can.LIGHTNING_SNAPSHOTS)
_in.fields("_TrainingEpochLoop", "_results", _rescue)
_in.fields("_TrainingEpochLoop", "_skip_next_val", _rescue, _SOME_RELEASES)
LIGHTNING_AFTER_CLOSURE = _Rows(LIGHTNING, "plugins.precision.precision").wrapped(
    "Precision._after_closure", _rescue
)
LIGHTNING_ITERATE = _Rows(LIGHTNING, "loops.fetchers").wrapped("_DataFetcher.__iter__", _rescue)
LIGHTNING_DRAW = _Rows(LIGHTNING, "loops.fetchers").wrapped(
    "_PrefetchDataFetcher.__next__", can.LIGHTNING_SNAPSHOTS
)
_Rows(LIGHTNING, "utilities.combined_loader").used("CombinedLoader._state_dicts", _rescue)
LOAD_BEST_SCORE = _Rows(LIGHTNING, "callbacks.model_checkpoint").wrapped(
    "ModelCheckpoint.load_state_dict", can.BEST_SCORE
)

_FABRIC = Library(
    "Lightning", {"lightning.fabric": "lightning", "lightning_fabric": "pytorch-lightning"}
)
NEW_FABRIC = _Rows(_FABRIC, "fabric").wrapped("Fabric.__init__", can.FABRIC_SETTINGS)
KILL_RANKS = _Rows(_FABRIC, "strategies.launchers.subprocess_script").wrapped(
    "_ChildProcessObserver._terminate_all", can.SUBPROCESS_RESCUE
)

# Composer.

_COMPOSER = _library("Composer", distribution="mosaicml")
_in = _Rows(_COMPOSER, "trainer.trainer")
NEW_COMPOSER_TRAINER = _in.wrapped("Trainer.__init__", can.COMPOSER_RESUME)
COMPOSER_FIT = _in.wrapped("Trainer.fit", can.COMPOSER_RESCUE)
COMPOSER_LOOP = _in.wrapped("Trainer._train_loop", can.COMPOSER_RESCUE)
COMPOSER_BATCH = _in.wrapped("Trainer._train_batch", can.COMPOSER_RESCUE)
COMPOSER_PASSES = _in.wrapped("Trainer._train_microbatches", can.COMPOSER_RESCUE)
COMPOSER_EVALUATE = _in.wrapped("Trainer._run_evaluators", can.COMPOSER_RESCUE)
_in.fields("Trainer", "_checkpoint_saver", can.COMPOSER_RESCUE)
_in = _Rows(_COMPOSER, "utils.checkpoint")
_in.used("_save_checkpoint", can.COMPOSER_RESCUE)
_in.used("_write_checkpoint_file", can.COMPOSER_RESCUE)

# DeepSpeed and Megatron.

_DEEPSPEED = _library("DeepSpeed")
DEEPSPEED_CONFIG = _Rows(_DEEPSPEED, "runtime.config").wrapped(
    "DeepSpeedConfig.__init__", can.DEEPSPEED_SETTINGS
)
_in = _Rows(_DEEPSPEED, "runtime.engine")
DEEPSPEED_LOAD = _in.wrapped("DeepSpeedEngine.load_checkpoint", can.DEEPSPEED_SETTINGS)
NEW_DEEPSPEED_ENGINE = _in.wrapped("DeepSpeedEngine.__init__", can.DEEPSPEED_STEPS)
DEEPSPEED_BACKWARD = _in.wrapped("DeepSpeedEngine.backward", can.DEEPSPEED_STEPS)
DEEPSPEED_UPDATE = _in.wrapped("DeepSpeedEngine._take_model_step", can.DEEPSPEED_STEPS)
_in.used("DeepSpeedEngine.was_step_applied", can.DEEPSPEED_STEPS)
ZERO_UPDATE = _in.wrapped("DeepSpeedEngine._take_model_step", can.SKIP_STEPS)
TIMED_FORWARDS.append(_in.wrapped("DeepSpeedEngine.forward", can.STEP_TIMES))

_MEGATRON = _library("Megatron-Core", "megatron.core", "megatron-core")
_in = _Rows(_MEGATRON, "optimizer.optimizer")
MEGATRON_SCALE_LOSS = _in.wrapped("MegatronOptimizer.scale_loss", can.MEGATRON_STEPS)
MEGATRON_UPDATES = _in.all_wrapped(
    "MixedPrecisionOptimizer.step FP32Optimizer.step ChainedOptimizer.step", can.MEGATRON_STEPS
)
_in = _Rows(_MEGATRON, "pipeline_parallel.schedules")
MEGATRON_FREE_OUTPUT = _in.wrapped("deallocate_output_tensor", can.MEGATRON_STEPS)
MEGATRON_BACKWARD = _in.wrapped("backward_step", can.MEGATRON_STEPS)

# Parsers of options.

CLICK_PARSE = _Rows(_library("click"), "core").wrapped("Command.parse_args", can.CLICK)
HYDRA_RUN = _Rows(_library("Hydra", distribution="hydra-core"), "core.utils").wrapped(
    "run_job", can.HYDRA
)
_in = _Rows(_library("OmegaConf"))
OMEGACONF_CLI = _in.wrapped("OmegaConf.from_cli", can.OMEGACONF)
OMEGACONF_LIST = _in.wrapped("OmegaConf.from_dotlist", can.OMEGACONF)
OMEGACONF_MERGE = _in.wrapped("OmegaConf.merge", can.OMEGACONF)
TYRO_CLI = _Rows(_library("tyro")).wrapped("cli", can.TYRO)
FIRE = _Rows(_library("fire")).wrapped("Fire", can.FIRE)

# Experiment trackers.

_WANDB = _library("W&B", "wandb")
WANDB_INIT = _Rows(_WANDB).wrapped("init", can.WANDB)
WANDB_ENDS = _Rows(_WANDB, "sdk.wandb_run").all_wrapped("Run.finish Run.__exit__", can.WANDB)
WANDB_SET_CONFIG = _Rows(_WANDB, "sdk.wandb_config").wrapped("Config._sanitize", can.WANDB)

_in = _Rows(_library("MLflow"), "tracking._tracking_service.client")
MLFLOW_CREATE = _in.wrapped("TrackingServiceClient.create_run", can.MLFLOW)
MLFLOW_PARAM = _in.wrapped("TrackingServiceClient.log_param", can.MLFLOW)
MLFLOW_BATCH = _in.wrapped("TrackingServiceClient.log_batch", can.MLFLOW)
MLFLOW_END = _in.wrapped("TrackingServiceClient.set_terminated", can.MLFLOW)
