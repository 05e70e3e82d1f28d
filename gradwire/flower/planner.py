"""What the server asks of the clients for one model, and how that model reaches them."""

from collections.abc import Collection
from dataclasses import replace

import gradwire as gw

from .choices import ExactTensors, RuleMatcher
from .downlink import Downlink
from .protocol import WHOLE, Instructions, Plan, Tensors
from .state import check_size
from .uplink import check_budgets, residual_bytes


class Planner:
    """The server's compression settings, which make a `Plan` for each model that goes out."""

    def __init__(self, exact: Collection[str] | None, decay: float, seed: int | None) -> None:
        self._exact, self._decay, self._seed = ExactTensors(exact), decay, seed
        self._rules = RuleMatcher()
        self._budgets_checked: Instructions | None = None

    def plan(
        self, model: Tensors, codec: gw.CodecLike | None, downlink: Downlink | None
    ) -> Plan | None:
        """`codec` is for the reply, if that is to hold a model. None means: send it plain."""
        # Boosted trees travel as bytes that grow each round, and there is nothing to compress.
        if not any(tensor.dtype.kind == "f" for tensor in model.values()):
            return None
        exact = self._exact.of(model)
        instructions = Instructions() if codec is None else self._uplink(model, codec, exact)
        copied = sum(model[name].nbytes for name in model.keys() - exact) if downlink else 0
        check_size(residual_bytes(model, instructions), copied)
        if codec is not None and instructions != self._budgets_checked:
            check_budgets(model, instructions)
            self._budgets_checked = instructions
        if not downlink:
            return Plan(instructions, model, model)
        downlink.publish(model, exact)
        return Plan(replace(instructions, exact_at=downlink.exact_at), model, downlink.client_model)

    def _uplink(self, model: Tensors, codec: gw.CodecLike, exact: set[str]) -> Instructions:
        # The server applies the rules, since a function cannot be sent to a client.
        rules = self._rules.match(codec, model, exact)
        numbers: dict[gw.Rule, int] = {}
        choices = [
            WHOLE
            if name in exact or rules[name].codec.is_exact
            else numbers.setdefault(rules[name], len(numbers))
            for name in model
        ]
        codecs = [str(rule.codec) for rule in numbers]
        return Instructions(codecs=codecs, choices=choices, decay=self._decay, seed=self._seed)
