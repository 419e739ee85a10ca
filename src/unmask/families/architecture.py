"""The one description of a network that both backends execute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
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
class Heads:
    """What may differ between a model's attention layers."""

    kv_heads: int
    head_dim: int
    rope: Rope


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta rule. In place of keys and values for every token, each value head keeps one matrix.

    Queries, keys and values first pass a causal convolution. For each token the matrix decays, and then what it
    recalls for the key moves towards the value.
    """

    key_heads: int
    value_heads: int  # consecutive ones share a key head
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Of queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_elements(self) -> int:
        """The matrices, and the convolution's last inputs."""
        return self.value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels


@dataclass(frozen=True)
class Experts:
    """Routed MLPs, of which the best-scoring are chosen for each row, and weighed by their scores.

    Sigmoid scores choose together with the router's preferences: first groups, by the sum of their best two, then
    experts within those.
    """

    count: int
    chosen: int
    mlp: int
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    scores: Literal["sigmoid", "softmax"] = "sigmoid"
    normalised: bool = True  # the chosen scores are made to sum to 1, before `scale`
    gates_mlp: bool = False  # a sigmoid of one more output weighs the layer's own MLP
    # A branch of their own: router and experts each norm the input, each expert has a learnt weight, and the experts'
    # sum and the layer's own MLP are normed before they are added.
    apart: bool = False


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
    """One pre-norm layer: grouped-query attention or a recurrence, then a gated MLP, experts or both."""

    mlp: int  # the width of the MLP that every row goes through, or 0
    experts: Experts | None = None  # added to that MLP
    rotary: bool = True
    qk_norm: bool = False
    heads: Heads | None = None  # if they are not the model's usual ones
    window: int | None = None  # a row sees this many positions, its own included
    kv_from: int | None = None  # an earlier layer whose keys and values it reads, having none of its own
    keys_as_values: bool = False  # one projection makes both
    value_norm: bool = False  # per head, and without weights
    gated: bool = False  # each head's query is followed by gates, whose sigmoids weigh what it attends to
    recurrence: DeltaRule | None = None  # in place of attention
    post_norms: bool = False  # each branch is normed again before it joins the residual stream
    scaled: bool = False  # the layer's output is multiplied by a learnt number

    @property
    def stores_kv(self) -> bool:
        return self.recurrence is None and self.kv_from is None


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
    activation: Literal["silu", "gelu"] = "silu"  # of every MLP's gates. GELU is the tanh approximation
    embedding_scale: float = 1.0
    score_scale: float | None = None  # of attention, if not 1 / sqrt(head_dim)
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)
    layer_embedding: int = 0  # the width of a further embedding of each token, for each layer
    self_conditioning: int = 0  # the width of an MLP that shows a canvas what the step before it predicted
    transformers_class: str | None = None  # set if the torch backend has transformers run it
    also_native: bool = False  # whether such a model's specs describe it in full. If not, they serve only estimates
    takes_images: bool = False

    @property
    def torch_only(self) -> bool:
        return self.transformers_class is not None and not self.also_native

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

    def heads_of(self, spec: LayerSpec) -> Heads:
        return spec.heads or Heads(self.kv_heads, self.head_dim, self.rope)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct ones, the usual one first."""
        return tuple(dict.fromkeys([self.rope, *(spec.heads.rope for spec in self.specs if spec.heads)]))

    def layer_shapes(self, layer: int) -> Shapes:
        spec = self.specs[layer]
        shapes = self._unrouted_shapes(spec)
        if spec.experts:
            for expert in range(spec.experts.count):
                shapes |= self._mlp_shapes(f"experts.{expert}.", spec.experts.mlp)
        return shapes

    def layer_weight_count(self, spec: LayerSpec) -> int:
        unrouted = _matrix_elements(self._unrouted_shapes(spec))
        return unrouted + (3 * spec.experts.count * spec.experts.mlp * self.hidden if spec.experts else 0)

    def input_shapes(self) -> Shapes:
        """What acts on a token's embedding before the first layer does."""
        shapes: Shapes = {}
        if self.layer_embedding:
            shapes["layer_projection.weight"] = (self.layers * self.layer_embedding, self.hidden)
            shapes["layer_projection_norm.weight"] = (self.layer_embedding,)
        if self.self_conditioning:
            shapes["conditioning.mlp_norm.weight"] = (self.hidden,)
            shapes |= self._mlp_shapes("conditioning.", self.self_conditioning)
        return shapes

    def table_shapes(self) -> Shapes:
        """Tensors of which a pass reads only its tokens' rows."""
        shapes: Shapes = {"embed.weight": (self.vocabulary, self.hidden)}
        if self.layer_embedding:
            shapes["layer_embed.weight"] = (self.vocabulary, self.layers * self.layer_embedding)
        return shapes

    def shapes(self) -> Shapes:
        """Every tensor, under the names that the backends use."""
        layers = {
            f"layers.{i}.{name}": shape for i in range(self.layers) for name, shape in self.layer_shapes(i).items()
        }
        head = {"norm.weight": (self.hidden,), "head.weight": (self.vocabulary, self.hidden)}
        return self.table_shapes() | self.input_shapes() | layers | head

    @property
    def weight_count(self) -> int:
        """The elements of every matrix but the tables."""
        outer = self.vocabulary * self.hidden + _matrix_elements(self.input_shapes())
        return outer + sum(map(self.layer_weight_count, self.specs))

    @property
    def products_per_row(self) -> int:
        """Weights that a row is multiplied by."""
        routed = (spec.experts for spec in self.specs if spec.experts)
        return self.weight_count - sum(3 * (own.count - own.chosen) * own.mlp * self.hidden for own in routed)

    @property
    def cached_per_token(self) -> int:
        """Elements of keys and values, in the layers that keep every token's."""
        return sum(self._kv_elements(spec) for spec in self.specs if not spec.window)

    @property
    def windowed_per_token(self) -> int:
        """Elements of keys and values, in the layers that keep only a window's."""
        return sum(self._kv_elements(spec) for spec in self.specs if spec.window)

    @cached_property
    def window(self) -> int:
        """The longest, or 0."""
        return max(spec.window or 0 for spec in self.specs)

    @cached_property
    def state_elements(self) -> int:
        """What the recurrent layers keep of one text."""
        return sum(spec.recurrence.state_elements for spec in self.specs if spec.recurrence)

    def _kv_elements(self, spec: LayerSpec) -> int:
        heads = self.heads_of(spec)
        return 2 * heads.kv_heads * heads.head_dim if spec.stores_kv else 0

    def _unrouted_shapes(self, spec: LayerSpec) -> Shapes:
        vector = (self.hidden,)
        mixer = self._recurrence_shapes(spec.recurrence) if spec.recurrence else self._attention_shapes(spec)
        shapes: Shapes = {"attention_norm.weight": vector, **mixer, "mlp_norm.weight": vector}
        if spec.mlp:
            shapes |= self._mlp_shapes("", spec.mlp)
        if spec.experts:
            shapes |= self._router_shapes(spec.experts)
        if spec.post_norms:
            shapes |= {"after_attention_norm.weight": vector, "after_mlp_norm.weight": vector}
        if width := self.layer_embedding:
            shapes["embedding_gate.weight"] = (width, self.hidden)
            shapes["embedding_out.weight"] = (self.hidden, width)
            shapes["after_embedding_norm.weight"] = vector
        if spec.scaled:
            shapes["output.scale"] = (1,)
        if spec.scaled and self.self_conditioning:
            shapes["canvas_output.scale"] = (1,)
        biased = (name for name in sorted(self.biased) if f"{name}.weight" in shapes and not spec.recurrence)
        return shapes | {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in biased}

    def _attention_shapes(self, spec: LayerSpec) -> Shapes:
        heads = self.heads_of(spec)
        queries = self.heads * heads.head_dim
        keys = heads.kv_heads * heads.head_dim
        shapes: Shapes = {"q.weight": (2 * queries if spec.gated else queries, self.hidden)}
        if spec.stores_kv:
            shapes["k.weight"] = (keys, self.hidden)
        if spec.stores_kv and not spec.keys_as_values:
            shapes["v.weight"] = (keys, self.hidden)
        shapes["out.weight"] = (self.hidden, queries)
        if spec.qk_norm:
            shapes["q_norm.weight"] = (heads.head_dim,)
        if spec.qk_norm and spec.stores_kv:
            shapes["k_norm.weight"] = (heads.head_dim,)
        if self.adapter:
            rank = self.adapter.rank
            shapes |= {"adapter_in.weight": (rank, queries), "adapter_out.weight": (self.hidden, rank)}
        return shapes

    def _recurrence_shapes(self, rule: DeltaRule) -> Shapes:
        values = rule.value_heads * rule.value_dim
        return {
            "mixed.weight": (rule.channels, self.hidden),  # queries, then keys, then values
            "out_gate.weight": (values, self.hidden),
            "strength.weight": (rule.value_heads, self.hidden),  # of the move towards the value, before a sigmoid
            "decay.weight": (rule.value_heads, self.hidden),
            "decay.shift": (rule.value_heads,),
            "decay.log_rate": (rule.value_heads,),  # the matrix decays by exp(-rate * softplus(decay + shift))
            "convolution.weight": (rule.channels, rule.taps),  # the oldest input's first
            "recalled_norm.weight": (rule.value_dim,),
            "out.weight": (self.hidden, values),
        }

    def _router_shapes(self, experts: Experts) -> Shapes:
        shapes: Shapes = {"router.weight": (experts.count, self.hidden)}
        if experts.scores == "sigmoid":
            shapes["router.preference"] = (experts.count,)
        if experts.gates_mlp:
            shapes["mlp_gate.weight"] = (1, self.hidden)
        if experts.apart:
            norms = ("router_norm", "experts_norm", "after_experts_norm", "after_shared_norm")
            shapes |= {f"{name}.weight": (self.hidden,) for name in norms}  # the router's input is also / sqrt(hidden)
            shapes["router.expert_weights"] = (experts.count,)
        return shapes

    def _mlp_shapes(self, prefix: str, width: int) -> Shapes:
        inward = (width, self.hidden)
        outward = (self.hidden, width)
        return {f"{prefix}gate.weight": inward, f"{prefix}up.weight": inward, f"{prefix}down.weight": outward}


def _matrix_elements(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values() if len(shape) == 2)
