"""The one description of a network that both backends execute."""

from dataclasses import dataclass

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Rope:
    """A rotary embedding: element i turns with element i + len(frequencies), then both are scaled."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Architecture:
    """Pre-norm layers of grouped-query attention and SwiGLU."""

    vocabulary: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    eps: float
    rope: Rope
    context: int
    biased: frozenset[str] = frozenset()  # which of q, k, v, out, gate, up and down
    qk_norm: bool = False

    def layer_shapes(self) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: Shapes = {
            "attention_norm.weight": (self.hidden,),
            "q.weight": (queries, self.hidden),
            "k.weight": (keys, self.hidden),
            "v.weight": (keys, self.hidden),
            "out.weight": (self.hidden, queries),
            "mlp_norm.weight": (self.hidden,),
            "gate.weight": (self.mlp, self.hidden),
            "up.weight": (self.mlp, self.hidden),
            "down.weight": (self.hidden, self.mlp),
        }
        if self.qk_norm:
            shapes |= {"q_norm.weight": (self.head_dim,), "k_norm.weight": (self.head_dim,)}
        return shapes | {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in sorted(self.biased)}

    def shapes(self) -> Shapes:
        """Every tensor, under the names that the backends use."""
        table = (self.vocabulary, self.hidden)
        layers = {
            f"layers.{i}.{name}": shape for i in range(self.layers) for name, shape in self.layer_shapes().items()
        }
        return {"embed.weight": table, **layers, "norm.weight": (self.hidden,), "head.weight": table}

    @property
    def products_per_row(self) -> int:
        """Weights that every row is multiplied by."""
        per_layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp
        return (self.layers * per_layer + self.vocabulary) * self.hidden

    @property
    def cached_per_token(self) -> int:
        """Elements of keys and values."""
        return 2 * self.layers * self.kv_heads * self.head_dim
