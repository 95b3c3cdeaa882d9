"""Which method a request gets, and which streams that takes."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from valid_ext.errors import InputError
from valid_ext.methods import M3ID, VCD, Chain, MaskOnly, Method, Reference, VaLiD, parse_method
from valid_ext.methods.storage import describe, from_description
from valid_ext.vision.architecture import Architecture

MAX_STREAMS = 8  # the base and the paper's seven layers
METHOD_KEY = "valid_method"  # in a request's `extra_args`, which the server fills from `vllm_xargs`
ROLE_KEY = "valid_role"  # there too, but only the scheduler may write it
_SERVED = (VaLiD, VCD, M3ID, MaskOnly, Chain)


def served_method(method: Method | str) -> Method:
    """The method, if the workers can run it. A fault there would end the engine and every request."""
    method = parse_method(method) if isinstance(method, str) else method
    parts = (method, method.first, method.second) if isinstance(method, Chain) else (method,)
    for kind in map(type, parts):
        if kind not in _SERVED:
            raise InputError(
                f"{kind.__name__} is not supported on vLLM; choose plain, valid, vcd, m3id, mask or valid+vcd"
            )
    if method.row_counts():
        raise InputError("a request takes one alpha and one beta, not a list")
    if math.inf in vars(method).values():
        raise InputError(f"a setting of {type(method).__name__} is too large")
    # Any other number that torch cannot take shows in a step on the meta device.
    logits = torch.empty(1, 1 + len(method.references()), 2, device="meta")
    last_step: Any = torch.empty(1, dtype=torch.int64, device="meta")
    try:
        method.contrast(logits[:, 0], logits[:, 1:], last_step)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        raise InputError(f"a setting of {type(method).__name__} is too large, or missing") from None
    return method


_named_method = functools.lru_cache(maxsize=256)(served_method)


def requested_method(extra_args: Mapping[str, Any] | None) -> Method | None:
    """The method that a request names, if any. A misspelt key is refused, or it would get the default."""
    named = {key: value for key, value in (extra_args or {}).items() if str(key).lower().startswith("valid")}
    if not named:
        return None
    if list(named) != [METHOD_KEY] or not isinstance(named[METHOD_KEY], str):
        raise InputError(
            f'a request names its method and settings in one text, as in "{METHOD_KEY}": "valid(alpha=0.5)"'
        )
    return _named_method(named[METHOD_KEY])


@dataclass(frozen=True)
class Plan:
    """A resolved method, as streams. Stream 0 is the base, and stream n runs `references[n - 1]`."""

    method: Method
    references: tuple[Reference, ...] = ()
    columns: tuple[int, ...] = ()  # the stream behind each of the op's `layer_logits`

    @property
    def streams(self) -> int:
        return 1 + len(self.references)


@dataclass(frozen=True)
class Role:
    """What the scheduler tells the workers of one stream."""

    group: str  # the base's request id
    stream: int
    plan: Plan
    photos: tuple[str, ...]  # the identifiers of the base's images

    @staticmethod
    def of(sampling_params: Any) -> "Role | None":
        role = (getattr(sampling_params, "extra_args", None) or {}).get(ROLE_KEY)
        return role if isinstance(role, Role) else None

    def identifier(self, photo: int, stream: int) -> str:
        """A stream's own name for an image, which keeps both its embeddings and its prefix cache apart."""
        return f"{self.photos[photo]}/{self.plan.references[stream - 1]!r}" if stream else self.photos[photo]


@dataclass(frozen=True)
class Settings:
    """An engine's own. They reach its processes in vLLM's `additional_config`."""

    method: Method
    max_streams: int

    def __post_init__(self) -> None:
        if type(self.max_streams) is not int or self.max_streams < 1:
            raise InputError(f"max_streams must be a whole number from 1, not {self.max_streams!r}")

    def stored(self) -> dict[str, Any]:
        return {"valid": {"method": describe(self.method), "max_streams": self.max_streams}}

    @classmethod
    def of(cls, vllm_config: Any) -> Self | None:
        """None in an engine that was started without the plug-in."""
        stored = vllm_config.additional_config.get("valid")
        return stored and cls(from_description(stored["method"]), stored["max_streams"])

    def plan(self, method: Method, architecture: Architecture) -> Plan:
        """For a prompt with images."""
        method = method.resolve(architecture)
        wanted = method.references()
        own = tuple(each for each in dict.fromkeys(wanted) if each.has_own_stream(architecture.tower, True))
        plan = Plan(method, own, tuple(own.index(each) + 1 if each in own else 0 for each in wanted))
        if plan.streams > self.max_streams:
            raise InputError(
                f"this method needs {plan.streams} streams, and the server's --max-streams is "
                f"{self.max_streams}: name fewer layers"
            )
        return plan
