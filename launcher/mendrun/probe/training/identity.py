"""Describes a training as it begins, and asks the supervisor which of the run's it is."""

from __future__ import annotations

import enum
import linecache
import os
import sys
from collections.abc import Mapping
from typing import Any

from .. import device
from ..context import Probe
from ..frames import user_frames, variables_of
from ..protocol import Fingerprint, Identity, Reply, TrainingBegins
from .digests import digest_now, spread
from .layout import layout_of
from .script.source_loops import loop_variables
from .script.variables import bytes_digest, number_text

_MOST_ITEMS = 32
_MOST_DEPTH = 2


def describe_training(
    probe: Probe, parameters: list[Any], settings: Mapping[str, Any], folder: str = ""
) -> Identity:
    calls = []
    lines = []
    variables = {}
    for frame in user_frames():
        code = frame.f_code
        values = variables_of(frame)
        bound = loop_variables(code, frame.f_lineno)
        calls.append((code.co_name, [plain_text(values.get(name)) for name in bound]))
        lines.append(linecache.getline(code.co_filename, frame.f_lineno).strip())
        variables.update(
            {
                f"{code.co_name}:{n}": v
                for n, v in values.items()
                if type(v) is int and abs(v) < 2**63
            }
        )
    parameters = [
        each for each in parameters if not sys.modules["torch"].nn.parameter.is_lazy(each)
    ]
    shapes = [tuple(getattr(each, "ds_shape", each.shape)) for each in parameters]
    described = {name: text for name, value in settings.items() if (text := _setting_text(value))}
    seed = sys.modules["torch"].initial_seed()
    return Identity(
        calls=_digest(calls),
        lines=_digest(lines),
        settings={**described, "the shapes of the weights": _digest(shapes)},
        weights=weights_digest(parameters),
        seed=None if seed == probe.startup_seed else seed,
        variables=dict(list(variables.items())[-_MOST_ITEMS:]),
        folder=folder and os.path.abspath(folder),
        is_after_load=probe.has_read_resume_point,
        remedies=probe.orders.remedies,
        layout=layout_of(parameters),
    )


def weights_digest(parameters: list[Any]) -> str:
    return "" if device.is_capturing() else digest_now(sampled_weights(parameters))


def sampled_weights(parameters: list[Any]) -> list[Any]:
    trained = [each for each in parameters if each.requires_grad] or parameters
    return device.readable(spread(trained))


def announce_training(
    probe: Probe,
    number: int,
    identity: Identity,
    fingerprints: tuple[Fingerprint, ...] = (),
    by_framework: bool = False,
) -> Reply:
    """Reports a training, and returns its number in the run.

    `number` stands unless the run has seen trainings before, which this may be one of.
    """
    request = probe.link.new_id() if probe.orders.prove else None
    probe.link.send(TrainingBegins(request, number, identity, fingerprints, by_framework))
    reply = None if request is None else probe.link.wait_for_reply(request)
    return reply if reply and reply.training is not None else Reply(0, training=number)


def _setting_text(value: Any) -> str:
    """Describes numbers and choices. Free text often names a run by the time, and is left out."""
    if type(value) in (list, tuple) and 0 < len(value) <= _MOST_ITEMS:
        items = list(map(_setting_text, value))
        return f"({', '.join(items)})" if all(items) else ""
    if isinstance(value, enum.Enum):
        return str(value.value)
    return value.__name__ if isinstance(value, type) else number_text(value) or ""


def plain_text(value: Any, depth: int = _MOST_DEPTH) -> str:
    """Describes a loop variable as it would be in any launch, so without an object's address."""
    kind = type(value)
    if kind in (str, bytes) or issubclass(kind, (os.PathLike, enum.Enum)):
        return str(value)
    if kind.__name__ == "ndarray" and not value.dtype.hasobject:  # such as a fold's indices
        return bytes_digest(value.flat[:4096].tobytes())
    if depth and issubclass(kind, (list, tuple, dict)):
        items = list(value.items() if isinstance(value, dict) else value[:_MOST_ITEMS])
        return str([plain_text(item, depth - 1) for item in items[:_MOST_ITEMS]])
    return _setting_text(value) or kind.__name__


def _digest(value: object) -> str:
    return bytes_digest(ascii(value).encode())
