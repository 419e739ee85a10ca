"""BERT and its kin, read as diffusion models that were only ever shown a little noise. Transformers runs them."""

from unmask.errors import UnmaskError
from unmask.families.architecture import Architecture, Diffusion, LayerSpec, Rope
from unmask.families.layout import MAX_LAYERS, Layout
from unmask.families.source import ModelFiles

CLASSES = ("BertForMaskedLM", "DistilBertForMaskedLM", "RobertaForMaskedLM", "XLMRobertaForMaskedLM")

_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
}


def layout(source: ModelFiles) -> Layout:
    name = source.config.architecture
    config = source.config.spelt(**_DISTILBERT_KEYS) if name.startswith("Distil") else source.config
    config.expect("is_decoder", False)
    config.expect("position_embedding_type", "absolute")
    closing = source.tokens.find("</s>", "[SEP]")[:1]
    if not closing:
        raise UnmaskError(f"The tokenizer.json of {source.name} has no </s> or [SEP]; download or copy it again.")
    # RoBERTa counts positions from just past its padding token.
    skipped = config.size("pad_token_id", 1, least=0) + 1 if "Roberta" in name else 0
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    spec = LayerSpec(config.size("intermediate_size") * 2 // 3)  # as many weights as its two matrices have
    architecture = Architecture(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        specs=(spec,) * config.size("num_hidden_layers", most=MAX_LAYERS),
        heads=heads,
        kv_heads=heads,
        head_dim=max(hidden // heads, 1),
        eps=0,
        rope=Rope(()),
        context=config.size("max_position_embeddings", least=skipped + 3) - skipped,
        diffusion=Diffusion("masked-lm", "full", source.mask("<mask>", "[MASK]"), closing=tuple(closing)),
        transformers_class=name,
    )
    return Layout(architecture, end_tokens=closing)
