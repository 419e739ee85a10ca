"""What a family supplies, and the config keys and tensor names that most families share."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from unmask.families.architecture import Architecture, Experts, LayerSpec
from unmask.families.config import Config
from unmask.families.rope import read_rope

MAX_LAYERS = 1024
LONGEST_BLOCK = 1024
_LARGEST_HEAD = 4096
MAX_EXPERTS = 1 << 16  # in all the layers together

_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


class Location(NamedTuple):
    """Where a checkpoint keeps one of `Architecture.shapes()`. Stacked matrices count as one, row after row."""

    stored: str
    shape: tuple[int, ...]
    first_row: int = 0  # within a tensor that holds several, one after another


@dataclass(frozen=True)
class Layout:
    architecture: Architecture
    locations: Mapping[str, Location] = field(default_factory=dict)
    unused: frozenset[str] = frozenset()  # tensors that a checkpoint may hold beside those
    further_files: Sequence[str] = ()  # of tensors, beside the model's own
    end_tokens: Sequence[int] = ()  # beyond those that its files declare
    template_defaults: Mapping[str, object] = field(default_factory=dict)
    variant: str | None = None
    draft_model: str | None = None  # a small model on the hub that drafts well for it
    borrowed_tokenizer: str | None = None  # a model on the hub, for a checkpoint that has none of its own
    pickled: bool = False  # whether its weights may have been published only as a pickle
    thinks: bool = True  # False if its template's switch for thinking is only inherited from its parent
    offsets: Mapping[str, float] = field(default_factory=dict)  # to add to what is stored, by the backends' names
    # Where checkpoints of one config differ in their tensors' names: the layout of one that holds these.
    fitted_to: "Callable[[Collection[str]], Layout] | None" = None


@dataclass(frozen=True)
class Names:
    """A checkpoint's names for its modules."""

    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    norm: str = "model.norm"
    head: str = "lm_head"
    modules: Mapping[str, str] = field(default_factory=dict)  # of a layer, where they are not the usual ones
    tensors: Mapping[str, str] = field(default_factory=dict)  # of a layer, where they are no module's weight or bias
    inputs: Mapping[str, str] = field(default_factory=dict)  # further modules beside the embedding
    experts: str = "mlp.experts"
    stacked: bool = False  # whether a layer's experts are two tensors in all

    def under(self, model: str) -> Self:
        return replace(self, embedding=f"{model}.embed_tokens", layers=f"{model}.layers", norm=f"{model}.norm")

    def of_input(self, tensor: str) -> str:
        module, kind = tensor.rsplit(".", 1)
        return f"{self.embedding.rpartition('.')[0]}.{self.inputs[module]}.{kind}"

    def of(self, layer: int, tensor: str) -> str:
        if tensor in self.tensors:
            return f"{self.layers}.{layer}.{self.tensors[tensor]}"
        module, kind = tensor.rsplit(".", 1)
        if module.startswith("experts."):
            _, number, part = module.split(".")
            stack = "down_proj" if part == "down" else "gate_up_proj"
            return f"{self.layers}.{layer}.{self.experts}.{stack if self.stacked else f'{number}.{part}_proj.{kind}'}"
        return f"{self.layers}.{layer}.{self.modules.get(module) or _LAYER_MODULES[module]}.{kind}"


def usual_architecture(
    config: Config, *, biased: Iterable[str] = (), qk_norm: bool = False, rotary_share: float = 1
) -> Architecture:
    config.expect("hidden_act", "silu", "swish")
    config.expect("use_sliding_window", False)
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    layers = config.size("num_hidden_layers", most=MAX_LAYERS)
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", hidden // heads, most=_LARGEST_HEAD)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", "a divisor of the number of heads")
    if head_dim % 2:
        raise config.wrong("head_dim", "even")
    config.expect("layer_types", ["full_attention"] * layers)
    rope, context = read_rope(config, head_dim, rotary_share)
    return Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        specs=(LayerSpec(config.size("intermediate_size"), qk_norm=qk_norm),) * layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        context=context,
        biased=frozenset(biased),
    )


def layer_types(config: Config, usual: list[str], *implemented: str) -> list[str]:
    kinds = config.checked("layer_types", usual, list[str], "a list of names")
    if not set(kinds) <= set(implemented):
        raise config.unsupported("layer_types")
    if len(kinds) != len(usual):
        raise config.wrong("layer_types", "as long as num_hidden_layers")
    return kinds


def softmax_experts(config: Config, layers: int) -> Experts:
    count = config.size("num_experts", most=MAX_EXPERTS // layers)
    chosen = config.size("num_experts_per_tok", most=count)
    return Experts(count, chosen, config.size("moe_intermediate_size"), scores="softmax")


def usual_layout(config: Config, architecture: Architecture, names: Names = Names()) -> Layout:
    """Modules that `names` gives the same name are fused, in the order of `Architecture.layer_shapes()`."""
    table = (architecture.vocabulary, architecture.hidden)
    head = f"{names.head}.weight"
    locations = {
        "embed.weight": Location(f"{names.embedding}.weight", table),
        "norm.weight": Location(f"{names.norm}.weight", (architecture.hidden,)),
        "head.weight": Location(f"{names.embedding}.weight" if config.get("tie_word_embeddings") else head, table),
    }
    for tensor, shape in (architecture.table_shapes() | architecture.input_shapes()).items():
        locations[tensor] = locations.get(tensor) or Location(names.of_input(tensor), shape)
    rows: dict[str, int] = {}
    for layer in range(architecture.layers):
        for tensor, shape in architecture.layer_shapes(layer).items():
            stored = names.of(layer, tensor)
            locations[f"layers.{layer}.{tensor}"] = Location(stored, shape, rows.get(stored, 0))
            rows[stored] = rows.get(stored, 0) + shape[0]
    old_buffers = (f"{names.layers}.{layer}.self_attn.rotary_emb.inv_freq" for layer in range(architecture.layers))
    return Layout(architecture, locations, frozenset({head, *old_buffers}))
