"""The one description of a network that both backends execute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Rope:
    """A rotary embedding: element i turns with element i + len(frequencies), then both are scaled."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class QueryScaling:
    """After the rotary embedding, queries grow by 1 + beta * ln(1 + position // span)."""

    beta: float
    span: int


@dataclass(frozen=True)
class Experts:
    """Routed MLPs.

    An expert's score is a sigmoid. Scores plus the router's preferences choose: first groups, by the sum of their
    best two, then experts within those. The scores alone weigh the chosen, normalised to sum to `scale`.
    """

    count: int
    chosen: int
    mlp: int
    groups: int
    chosen_groups: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    """A low-rank term beside attention's output projection, which only the segments that ask for it get."""

    rank: int
    scale: float


@dataclass(frozen=True)
class Diffusion:
    """How a diffusion model was trained to be read."""

    preset: str  # names its published sampler
    # What finished text sees: everything, its own block and earlier ones, or only its past.
    attention: Literal["full", "blocks", "causal"]
    mask: int | None  # None if its noise is random tokens
    block: int | None = None
    shifted: bool = False  # a row predicts the place after its own
    autoregressive: bool = False  # causal rows also predict the next token, as an ordinary model's do
    opening: int | None = None  # if set, it also reads a whole text as one block after this token, which sees no other
    closing: tuple[int, ...] = ()  # tokens that end every canvas
    defaults: Mapping[str, float] = field(default_factory=dict, hash=False)  # where the checkpoint amends the preset


@dataclass(frozen=True)
class LayerSpec:
    """One pre-norm layer: grouped-query attention, then SwiGLU."""

    mlp: int  # the width of the MLP that every row goes through
    experts: Experts | None = None  # added to that MLP
    rotary: bool = True
    qk_norm: bool = False


@dataclass(frozen=True)
class LongContext:
    """A way past the trained context. It costs short texts some quality, so it applies only when asked for."""

    rope: Rope
    context: int


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    specs: tuple[LayerSpec, ...]
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: Rope
    context: int
    long_context: LongContext | None = None
    biased: frozenset[str] = frozenset()  # which of q, k, v, out, gate, up and down
    query_scaling: QueryScaling | None = None
    adapter: Adapter | None = None
    diffusion: Diffusion | None = None
    # Set if the layers are of another kind, which transformers runs. The sizes above then serve only estimates.
    transformers_class: str | None = None
    takes_images: bool = False

    @property
    def layers(self) -> int:
        return len(self.specs)

    @property
    def max_context(self) -> int:
        return self.long_context.context if self.long_context else self.context

    def for_context(self, context: int) -> "Architecture":
        if self.long_context is None or context <= self.context:
            return self
        return replace(self, rope=self.long_context.rope, context=self.long_context.context, long_context=None)

    def layer_shapes(self, layer: int) -> Shapes:
        spec = self.specs[layer]
        shapes = self._unrouted_shapes(spec)
        if spec.experts:
            for expert in range(spec.experts.count):
                shapes |= self._mlp_shapes(f"experts.{expert}.", spec.experts.mlp)
        return shapes

    def layer_weight_count(self, spec: LayerSpec) -> int:
        unrouted = sum(math.prod(shape) for shape in self._unrouted_shapes(spec).values() if len(shape) == 2)
        return unrouted + (3 * spec.experts.count * spec.experts.mlp * self.hidden if spec.experts else 0)

    def shapes(self) -> Shapes:
        """Every tensor, under the names that the backends use."""
        table = (self.vocabulary, self.hidden)
        layers = {
            f"layers.{i}.{name}": shape for i in range(self.layers) for name, shape in self.layer_shapes(i).items()
        }
        return {"embed.weight": table, **layers, "norm.weight": (self.hidden,), "head.weight": table}

    @property
    def weight_count(self) -> int:
        """The elements of every matrix but the embedding table."""
        return self.vocabulary * self.hidden + sum(map(self.layer_weight_count, self.specs))

    @property
    def products_per_row(self) -> int:
        """Weights that a row is multiplied by."""
        routed = (spec.experts for spec in self.specs if spec.experts)
        return self.weight_count - sum(3 * (own.count - own.chosen) * own.mlp * self.hidden for own in routed)

    @property
    def cached_per_token(self) -> int:
        """Elements of keys and values."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def _unrouted_shapes(self, spec: LayerSpec) -> Shapes:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        shapes: Shapes = {
            "attention_norm.weight": (self.hidden,),
            "q.weight": (queries, self.hidden),
            "k.weight": (keys, self.hidden),
            "v.weight": (keys, self.hidden),
            "out.weight": (self.hidden, queries),
            "mlp_norm.weight": (self.hidden,),
            **self._mlp_shapes("", spec.mlp),
        }
        if spec.qk_norm:
            shapes |= {"q_norm.weight": (self.head_dim,), "k_norm.weight": (self.head_dim,)}
        if self.adapter:
            rank = self.adapter.rank
            shapes |= {"adapter_in.weight": (rank, queries), "adapter_out.weight": (self.hidden, rank)}
        if spec.experts:
            shapes |= {"router.weight": (spec.experts.count, self.hidden), "router.preference": (spec.experts.count,)}
        return shapes | {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in sorted(self.biased)}

    def _mlp_shapes(self, prefix: str, width: int) -> Shapes:
        inward = (width, self.hidden)
        outward = (self.hidden, width)
        return {f"{prefix}gate.weight": inward, f"{prefix}up.weight": inward, f"{prefix}down.weight": outward}
