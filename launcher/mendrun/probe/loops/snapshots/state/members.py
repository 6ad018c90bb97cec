"""Says which objects are looked into and what is inside each, and changes one such member.

It reads and writes their dicts, so none of the job's own code runs.
"""

from __future__ import annotations

import _random
import collections
import ctypes
import functools
import linecache
import random
import re
import sys
from collections.abc import Mapping
from types import (
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, Union

from ....frames import is_library, variables_of
from ....training.script.sources import own_modules
from ..libraries import is_known_library
from .values import CannotSnapshot, find_class

Key = Union[str, int]  # noqa: UP007
SEQUENCES = (list, tuple, collections.deque)
_BASES = (collections.OrderedDict, dict, set, frozenset, *SEQUENCES)
ATTRIBUTES = "its attributes"  # the key of the `__dict__` of a list's or a dict's subclass
_OPTIMIZER_STATE = "state of weight "
ZERO_3_SHARDS = ("fp32_partitioned_groups_flat", "fp16_partitioned_groups_flat")
_IN_MODULES = ("_parameters", "_buffers", "_modules", "training")
# What is looked into in a library's objects, by the name of a class or of one of its bases.
# Whatever else they have serves this process alone, or follows from these.
_ONLY = {
    "DeepSpeedEngine": (
        *_IN_MODULES, "optimizer", "lr_scheduler", "global_steps", "global_samples", "micro_steps",
        "skipped_steps", "gas_boundary_ctr",
    ),
    "DeepSpeedOptimizer": (
        "optimizer", "loss_scaler", "loss_scale_config", "cur_scale", "cur_iter", *ZERO_3_SHARDS,
    ),
    "DistributedDataParallel": (*_IN_MODULES, "_comm_hooks"),
    "FullyShardedDataParallel": _IN_MODULES,
    "OptimizedModule": _IN_MODULES,
    "GradScaler": ("_scale", "_growth_tracker"),
    "Accelerator": ("step", "scaler", "_optimizers", "_schedulers", "_models"),
    "DataLoader": (
        "dataset", "sampler", "batch_sampler", "generator", "iteration", "synchronized_generator",
        "base_dataloader", "collate_fn",
    ),
    "DeepSpeedDataLoader": ("dataset", "data_sampler"),
    "_FabricDataLoader": ("_dataloader", "_num_iter_calls"),
    "DictConfig": ("_content",),  # OmegaConf's, as are the next two
    "ListConfig": ("_content",),
    "ValueNode": ("_val",),
}  # fmt: skip
_OF_THIS_PROCESS = ("_metric_attributes", "_current_fx_name")  # in a LightningModule
_OF_RESOURCES = ("close", "__del__", "__enter__")
_PROBE = __name__.partition(".")[0]
_WRAPPERS = (collections.UserDict, collections.UserList, collections.ChainMap)
_WHOLE = {
    "Namespace", "SimpleNamespace", "Sampler", "Dataset", "LossScalerBase", "LossScaleConfig",
    "PowerSGDState", "PostLocalSGDState", "ModelAverager", "SobolEngine",
}  # fmt: skip


class Members:
    """Remembers for each class what is looked into."""

    def __init__(self, framework: Mapping[str, Any] | None = None) -> None:
        """`framework` has rows like those of `_ONLY`. One with None has all members count."""
        self._framework = framework or {}
        self._packages: set[str] = set()
        self._torch = torch = sys.modules["torch"]
        fields = {*vars(torch.nn.Module()), *_OF_THIS_PROCESS}
        self._module_fields = frozenset(fields) - set(_IN_MODULES)
        self._kinds: dict[type, Any] = {}
        self.passed_over: dict[str, set[Key]] = {}  # of each module's globals

    def add_package(self, package: str) -> None:
        """Has an installed package count as the job's own, since its training loop is there."""
        if package not in self._packages:
            self._packages.add(package)
            self._kinds = {}

    def is_own(self, module: str | None) -> bool:
        name = module if type(module) is str else ""
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        is_by_place = isinstance(file, str) and not (is_library(file) or is_known_library(name))
        return is_by_place or (bool(name) and name.partition(".")[0] in self._packages)

    def is_looked_into(self, value: Any) -> bool:
        """Tells it for an object that is no container."""
        kind = type(value)
        if kind is FunctionType:
            return bool(value.__closure__ or state_of_function(value)) and self.is_own(
                value.__module__
            )
        if issubclass(kind, type):
            return self.is_own(value.__module__)
        return kind is CellType or self._names_in(kind) != ()

    def may_be_plain(self, kind: Any) -> bool:
        """Tells whether it is an installed package's class whose objects may be only data."""
        return _is_simple_class(kind) and self._names_in(kind) == ()

    def can_make(self, name: str) -> bool:
        """Tells whether an object of that class consists of the members that are saved."""
        try:
            return self.is_own(name.partition(":")[0]) or self.may_be_plain(find_class(name))
        except CannotSnapshot:
            return False

    def _names_in(self, kind: type) -> tuple[str, ...] | None:
        """Returns None where all members count."""
        if kind not in self._kinds:
            bases = [base.__name__ for base in kind.__mro__]
            if known := [self._framework[name] for name in bases if name in self._framework]:
                self._kinds[kind] = known[0]
                return self._kinds[kind]  # type: ignore[no-any-return]
            only = next((_ONLY[name] for name in bases if name in _ONLY), None)
            has_state = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
            is_data = hasattr(kind, "__dataclass_fields__") or not _WHOLE.isdisjoint(bases)
            is_own = self.is_own(kind.__module__)
            is_whole = is_own or has_state or is_data or kind in _WRAPPERS
            self._kinds[kind] = only if only and not is_own else None if is_whole else ()
        return self._kinds[kind]  # type: ignore[no-any-return]

    def of(self, value: Any) -> Mapping[Key, Any]:
        kind = type(value)
        if issubclass(kind, (dict, *SEQUENCES)):
            return _of_container(value)
        if kind is ModuleType and (passed := self.passed_over.get(value.__name__)):
            named = _named(vars(value))  # torch.compile adds globals such as `__builtins_dict_0`
            return {name: named[name] for name in sorted(named.keys() - passed)}
        if kind is FrameType:
            return _named(variables_of(value))
        if kind is GeneratorType:
            is_paused = value.gi_frame and not value.gi_running
            return _named(variables_of(value.gi_frame)) if is_paused else {}
        if kind is FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or ())  # noqa: B905
            return {**state_of_function(value), **dict(cells)}
        return self._of_object(value)

    def beside(self, value: Any) -> Mapping[Key, Any]:
        """Gives the attributes of a weight or of a long container, whose values are saved whole."""
        if type(value) is not self._torch.nn.Parameter:
            is_container = issubclass(type(value), (dict, *SEQUENCES))
            return {ATTRIBUTES: found} if is_container and (found := attributes_of(value)) else {}
        public = (item for item in vars(value).items() if item[0][0] != "_")
        return {name: each for name, each in public if name in self._assigned_names}

    @functools.cached_property
    def _assigned_names(self) -> set[str]:
        """Those that the job's code sets. A library's attributes on a weight serve one process."""
        files = (file for name, file in own_modules().items() if self.is_own(name))
        lines = (line for file in files for line in linecache.getlines(file))
        return {name for line in lines for name in re.findall(r"\.(\w+) *=(?!=)", line)}

    def _of_object(self, value: Any) -> Mapping[Key, Any]:
        kind = type(value)
        found = _named({**slots_of(value), **(dict_of(value) or {})})
        only = self._names_in(kind) if self.is_looked_into(value) else None
        if only:
            kept: dict[Key, Any] = {name: found[name] for name in only if name in found}
            return {**kept, **_states_of(value, value.state)} if is_zero_3(value) else kept
        if issubclass(kind, self._torch.nn.Module):
            return {name: each for name, each in found.items() if name not in self._module_fields}
        if issubclass(kind, self._torch.optim.Optimizer) and "state" in found:
            found = {name: each for name, each in found.items() if not str(name).endswith("_hooks")}
            found.update(_states_of(value, found.pop("state")))
        return found


def _of_container(value: Any) -> dict[Key, Any]:
    base = base_of(value)
    items: Any = enumerate(base.__iter__(value))
    found = _by_key(value) if issubclass(base, dict) else dict(items)
    if attributes := attributes_of(value):
        found[ATTRIBUTES] = attributes
    return found


def base_of(container: Any) -> Any:
    """Gives the class of Python's own whose methods read and change it."""
    return next(each for each in _BASES if issubclass(type(container), each))


def attributes_of(container: Any) -> Any:
    """Gives what a subclass keeps beside its items, as a ring buffer does its position."""
    kind: Any = type(container)
    attributes = dict_of(container) if _has_attributes(kind) else None
    return None if attributes is container else attributes


@functools.lru_cache(maxsize=1024)
def _has_attributes(kind: Any) -> bool:
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names or is_known_library(package):
        return False
    found = (vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base))
    return type(next(found, None)) is GetSetDescriptorType  # and not a property


@functools.lru_cache(maxsize=1024)
def _is_simple_class(kind: Any) -> bool:
    """Python's own, and the libraries that mendrun knows, keep much that is of one process."""
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names or package == _PROBE or is_known_library(package):
        return False
    return kind.__new__ is object.__new__ and not any(hasattr(kind, n) for n in _OF_RESOURCES)


def state_of_function(function: Any) -> dict[Key, Any]:
    """Gives its attributes, and the default arguments that it can change."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    found = _named(vars(function))
    for number, default in enumerate(defaults):
        if isinstance(default, (list, dict, set, collections.deque)):
            found[f"default {number}"] = default
    return found


def dict_of(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def is_optimizer_state(key: Key) -> bool:
    return isinstance(key, str) and key.startswith(_OPTIMIZER_STATE)


def set_member(holder: Any, key: Key, value: Any) -> None:
    kind = type(holder)
    if type(key) is str and key == ATTRIBUTES:
        object.__setattr__(holder, "__dict__", value)
    elif issubclass(kind, dict):
        base_of(holder).__setitem__(holder, _real_key(holder, key), value)
    elif issubclass(kind, (list, collections.deque)):
        base_of(holder).__setitem__(holder, key, value)
    elif kind is FrameType:
        _set_variable(holder, str(key), value)
    elif (
        kind is FunctionType and str(key).isidentifier() and key not in holder.__code__.co_freevars
    ):
        vars(holder)[key] = value
    elif issubclass(kind, (tuple, GeneratorType, FunctionType)):
        raise CannotSnapshot(f"a {kind.__name__} cannot be changed")
    elif issubclass(kind, type):
        type.__setattr__(holder, str(key), value)
    elif is_optimizer_state(key):
        holder.state[_weights_of(holder)[int(str(key)[len(_OPTIMIZER_STATE) :])]] = value
    elif key in _slot_names(kind):  # type: ignore[arg-type]
        object.__setattr__(holder, str(key), value)
    else:
        dict_of(holder)[key] = value


def _set_variable(frame: Any, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables_of(frame)  # which lets go of the copies


def _named(members: Mapping[str, Any]) -> dict[Key, Any]:
    return {name: each for name, each in members.items() if str(name)[:2] != "__"}


def _by_key(value: dict[Any, Any]) -> dict[Key, Any]:
    items = enumerate(list(dict.items(value)))
    return {name_of_key(place, key): each for place, (key, each) in items}


def name_of_key(place: int, key: Any) -> Key:
    """Another key than a text or an integer, such as a weight, is known by its place."""
    return key if type(key) in (str, int) else f"#{place}"


def _real_key(holder: dict[Any, Any], key: Key) -> Any:
    if not (isinstance(key, str) and key[:1] == "#" and key[1:].isdecimal()) or key in holder:
        return key
    if int(key[1:]) >= len(holder):
        raise CannotSnapshot("it has gained a key that is no text or integer")
    return list(holder)[int(key[1:])]


def is_zero_3(value: Any) -> bool:
    return type(value).__name__ == "DeepSpeedZeroOptimizer_Stage3"


def _states_of(optimizer: Any, state: Any) -> dict[Key, Any]:
    weights = enumerate(_weights_of(optimizer))
    return {f"{_OPTIMIZER_STATE}{n}": state[each] for n, each in weights if each in state}


def _weights_of(optimizer: Any) -> list[Any]:
    if is_zero_3(optimizer):  # between its updates, the inner optimizer has no weights
        return list(vars(optimizer)[ZERO_3_SHARDS[0]])
    return [each for group in vars(optimizer)["param_groups"] for each in group["params"]]


@functools.lru_cache(maxsize=1024)
def _slot_names(kind: Any) -> list[str]:
    if kind is CellType:
        return ["cell_contents"]
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in bases for name in base if type(base[name]) is MemberDescriptorType]


def slots_of(value: Any) -> dict[str, Any]:
    """Gives the members that are in no dict: those of `__slots__`, or a closure's variable."""
    found = {}
    for name in _slot_names(type(value)):  # type: ignore[arg-type]
        try:
            found[name] = object.__getattribute__(value, name)
        except (AttributeError, ValueError):  # it is not set
            continue
    return found


def generator_state(value: Any) -> Any:
    """Returns a random generator's state, or None for any other object."""
    kind = type(value)
    numpy = sys.modules.get("numpy.random")
    if kind is sys.modules["torch"].Generator:
        return value.get_state()
    if issubclass(kind, _random.Random) and kind.__name__ != "SystemRandom":
        return _random.Random.getstate(value), getattr(value, "gauss_next", None)
    if numpy and kind is getattr(numpy, "RandomState", None):
        return value.get_state(legacy=False)
    if numpy and kind is getattr(numpy, "Generator", None):
        spawned = generator_state(value.bit_generator._seed_seq) or {}
        return {**value.bit_generator.state, **spawned}
    if numpy and kind is getattr(numpy, "SeedSequence", None):
        entropy = (
            value.entropy
            if type(value.entropy) is int
            else sys.modules["numpy"].ravel(value.entropy).tolist()
        )
        return {"seeds": [entropy, value.spawn_key, value.pool_size, value.n_children_spawned]}
    return None


def generator_for(state: Any) -> Any:
    """Makes a generator that takes this state."""
    torch = sys.modules["torch"]
    if isinstance(state, torch.Tensor):
        is_on_host = state.shape == torch.default_generator.get_state().shape
        return torch.Generator("cpu" if is_on_host else "cuda")
    if isinstance(state, tuple):
        return random.Random()
    numpy = sys.modules["numpy.random"]
    seeds = numpy.SeedSequence()
    if "bit_generator" not in state:
        return seeds
    kinds = {kind.__name__: kind for kind in numpy.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](seeds)
    return numpy.RandomState(bits) if "has_gauss" in state else numpy.Generator(bits)


def set_generator_state(value: Any, state: Any) -> None:
    if isinstance(value, _random.Random):
        _random.Random.setstate(value, state[0])
        value.gauss_next = state[1]  # type: ignore[attr-defined]
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = state
        if "seeds" in state:
            set_generator_state(value.bit_generator._seed_seq, state)
    elif hasattr(value, "n_children_spawned"):
        entropy, key, size, spawned = state["seeds"]
        value.__init__(entropy, spawn_key=key, pool_size=size, n_children_spawned=spawned)
    else:
        value.set_state(state)
