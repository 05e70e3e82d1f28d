"""What the DDP hook and DiLoCo share: one rank's encoder, its link, and their saved form."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from torch import Tensor

import gradwire as gw

from .device import DeviceEncoder
from .link import Link
from .reduction import Reduction, choose_strategy
from .rules import Schedule, codec_for, short_name

_STATE_VERSION = 1


def check_scaler(scaler: object) -> None:
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise gw.InputError(f"scaler must be a GradScaler, not {type(scaler).__name__}")


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise gw.InputError(f"{name} must be an integer of at least {least}, not {value!r}")


class Peer:
    """`steps` counts the steps taken, and `strategy` is the one in use."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        codec: Schedule,
        link: Link,
        *,
        strategy: str,
        seed: int,
        on_device: bool | None,
        **options: Any,
    ) -> None:
        require_count("seed", seed, 0)
        if not parameters:
            raise gw.InputError("the model has no parameter that requires a gradient")
        self.strategy, self.steps = choose_strategy(strategy, link.size), 0
        self._link = link
        self._labels = {short_name(number): name for number, name in enumerate(parameters)}
        self._parameters = {key: parameters[name] for key, name in self._labels.items()}
        if on_device is None:
            on_device = not all(parameter.is_cpu for parameter in parameters.values())
        # Ranks that drew the same random numbers would make the same errors, which do not average.
        self._encoder = (DeviceEncoder if on_device else gw.Encoder)(
            codec, seed=int(seed) * link.size + link.rank, **options
        )
        rules = self._encoder.rules
        for name, parameter in parameters.items():
            codec_for(rules, name, parameter)

    @property
    def stats(self) -> gw.Stats:
        """Sizes and errors of this rank's messages."""
        return self._encoder.stats

    @property
    def bytes_sent(self) -> int:
        """Bytes that this rank has addressed to other ranks."""
        return self._link.sent

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, in types that `torch.load(weights_only=True)` accepts."""
        return {
            **self._layout(),
            "steps": self.steps,
            "bytes_sent": self._link.sent,
            "encoder": self._encoder.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from the `state_dict()` of the same rank. A refused state changes nothing."""
        self._check(state)
        self._encoder.load_state_dict(state["encoder"])
        self.steps, self._link.sent = state["steps"], state["bytes_sent"]

    def _reduction(self, partial: bool = False) -> Reduction:
        return Reduction(
            self._link, self._encoder, self.strategy, labels=self._labels, partial=partial
        )

    def _layout(self) -> dict[str, Any]:
        """Everything that gives a residual its meaning."""
        return {
            "kind": type(self).__name__,
            "version": _STATE_VERSION,
            "world_size": self._link.size,
            "rank": self._link.rank,
            "strategy": self.strategy,
            "parameters": [
                [self._labels[key], list(one.shape)] for key, one in self._parameters.items()
            ],
        }

    def _check(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or "encoder" not in state:
            raise gw.InputError(f"expected the state_dict() of a {type(self).__name__}")
        for field, expected in self._layout().items():
            if (found := state.get(field)) != expected:
                if isinstance(expected, list):
                    raise gw.InputError(f"the state was saved with other {field}")
                raise gw.InputError(
                    f"the state's {field} is {found!r}, but here it is {expected!r}"
                )
        for field in ("steps", "bytes_sent"):
            require_count(f"the state's {field}", state.get(field), 0)
