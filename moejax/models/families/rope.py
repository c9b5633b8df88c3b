"""The rotary embedding's keys in config.json."""

import dataclasses
import math
from typing import Annotated, Any, Literal, Self

import pydantic

from moejax.errors import InputError
from moejax.models.rotary import Rotary

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Theta = Annotated[float, pydantic.Field(gt=1, allow_inf_nan=False)]
Share = Annotated[float, pydantic.Field(gt=0, le=1)]
Positions = Annotated[int, pydantic.Field(gt=0, lt=2**31)]
_Kind = Literal["default", "linear", "yarn", "proportional"]


class Rope(pydantic.BaseModel, extra="forbid"):
    """`rope_parameters`, or transformers 4's `rope_scaling`."""

    rope_type: _Kind | None = None
    type: _Kind = "default"
    rope_theta: Theta | None = None
    partial_rotary_factor: Share | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Positions | None = None
    attention_factor: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    beta_fast: NonNegative | None = None
    beta_slow: NonNegative | None = None
    truncate: bool = True
    # These divide the pairs among an image's axes, which in text all have the token's position.
    mrope_section: list[int] | None = None
    mrope_interleaved: bool | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class RopeConfig(pydantic.BaseModel):
    max_position_embeddings: Positions
    original_max_position_embeddings: Positions | None = None
    rope_theta: Theta = 10000.0
    partial_rotary_factor: Share | None = None
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None

    @property
    def _rope(self) -> Rope:
        legacy = self.rope_scaling
        return legacy if legacy and legacy.model_fields_set else self.rope_parameters or Rope()

    @property
    def _trained_context(self) -> int:
        return (
            self.original_max_position_embeddings
            or self._rope.original_max_position_embeddings
            or self.max_position_embeddings
        )

    @property
    def _stretch(self) -> float:
        if self._rope.kind == "default":
            return 1.0
        return self._rope.factor or self.max_position_embeddings / self._trained_context

    @property
    def context(self) -> int:
        """Users turn scaling on to go beyond `max_position_embeddings`, and leave that be."""
        stretched = int(min(self._stretch * self._trained_context, 2**31 - 1))
        return max(self.max_position_embeddings, stretched)

    @property
    def softmax_gain(self) -> float:
        """DeepSeek applies part of YaRN's gain to whole queries and keys."""
        return self._yarn_gain(self._rope.mscale_all_dim or 0) ** 2

    def rotary(self, head_dim: int, *, partial: bool = False) -> Rotary:
        rope = self._rope
        share = rope.partial_rotary_factor or self.partial_rotary_factor or 1
        theta = rope.rope_theta or self.rope_theta
        if rope.kind == "proportional":
            still = head_dim // 2 - int(share * head_dim // 2)
            return Rotary(head_dim, theta, rope.factor or 1.0, still_pairs=still)
        if share != 1 and not partial:
            raise InputError(f"config.json: this family has no partial_rotary_factor, here {share}")
        plain = Rotary(int(head_dim * share), theta, self._stretch)
        if rope.kind != "yarn":
            return plain
        low = plain.pair_with(rope.beta_fast or 32, self._trained_context)
        high = plain.pair_with(rope.beta_slow or 1, self._trained_context)
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        gain = self._yarn_gain(1)
        if rope.mscale and rope.mscale_all_dim:
            gain = self._yarn_gain(rope.mscale) / self._yarn_gain(rope.mscale_all_dim)
        ramp = max(low, 0), min(high, plain.width - 1)
        return dataclasses.replace(plain, ramp=ramp, gain=rope.attention_factor or gain)

    def _yarn_gain(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self._stretch, 1))


class RopeByKind(RopeConfig):
    """For a family whose `rope_parameters` may have an entry for each kind of layer."""

    rope_by_kind: dict[str, Rope] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apart(cls, config: dict[str, Any]) -> dict[str, Any]:
        rope = config.get("rope_parameters")
        if isinstance(rope, dict) and any(isinstance(each, dict) for each in rope.values()):
            kinds = {kind: each for kind, each in rope.items() if isinstance(each, dict)}
            return config | {"rope_parameters": None, "rope_by_kind": kinds}
        return config

    @property
    def context(self) -> int:
        """Layers with a window need no scaling, so the longest counts."""
        alone = self.model_copy(update={"rope_by_kind": {}})
        contexts = (alone.with_rope(rope).context for rope in self.rope_by_kind.values())
        return max([super().context, *contexts])

    def rope_of(self, kind: str, usual: Rope) -> Rope:
        if self.rope_by_kind and kind not in self.rope_by_kind:
            raise InputError(f"config.json: rope_parameters lacks {kind}")
        return self.rope_by_kind.get(kind, usual)

    def with_rope(self, rope: Rope) -> Self:
        return self.model_copy(update={"rope_scaling": None, "rope_parameters": rope})
