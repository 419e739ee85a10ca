"""Tiny random checkpoints, written by transformers, with a byte-level tokenizer."""

import json

import numpy as np
import tokenizers
import torch
import transformers

from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import FILE_NAME, DenoiserRecipe, DenoiserWeights, is_matrix

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END = 2
VOCABULARY = 259
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Sizes that fill no tile, group or vector evenly.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": END,
}


def write_model(folder, family="Llama", seed=0, shard_size="1GB", dtype=torch.float32, **config):
    torch.manual_seed(seed)
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**SIZES | config))
    with torch.no_grad():  # the default initialisation leaves norms at one, biases at zero and attention flat
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name else 0, 0.2 if weight.ndim == 1 else 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return write_tokenizer(folder)


def write_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(CONTROLS + alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": CONTROLS[END]}))
    return folder


def random_denoiser(checkpoint, seed=0):
    recipe, random = (
        DenoiserRecipe((0, 1), width=64, mlp=96, refinement_mlp=80, block=4, window=96),
        np.random.default_rng(seed),
    )
    tensors = {
        name: random.normal(len(shape) == 1, shape[-1] ** -0.5 if is_matrix(name, shape) else 0.3, shape).astype("f")
        for name, shape in recipe.shapes(checkpoint.architecture.hidden).items()
    }
    tensors["input.scale"] += 1
    tensors["output.weight"] *= 4  # confident enough to be given rows
    return DenoiserWeights(recipe, tensors, random.permutation(VOCABULARY)[:100].astype(np.int32), [])


def write_denoiser(folder, model):
    checkpoint = Checkpoint(model)
    random_denoiser(checkpoint).save(folder / FILE_NAME, checkpoint)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(len(CONTROLS), VOCABULARY, count).tolist()
