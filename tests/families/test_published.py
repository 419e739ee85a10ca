"""The shapes of published checkpoints that cannot be downloaded in a test: their configs, and their tensors."""

import itertools
import math
import re

import pytest

from unmask.families import read_layout
from unmask.families.config import Config
from unmask.families.foreign_keys import refuse_unread
from unmask.families.small_files import SmallFiles
from unmask.families.source import ModelFiles
from unmask.families.tokenizer_files import TokenizerFiles
from unmask.loading.tensors import StoredTensors, Weights


class Index(Weights):
    files = ()
    read = table = None

    def __init__(self, shapes):
        self._shapes = shapes

    def __iter__(self):
        return iter(self._shapes)

    def shape(self, stored):
        return self._shapes[stored]


def spelt_out(prefix, layers, shapes):
    """A {a,b} in a name stands for each."""
    for layer, (name, shape) in itertools.product(layers, shapes.items()):
        for parts in itertools.product(*(part.split(",") for part in re.split("[{}]", name))):
            yield f"{prefix}.layers.{layer}.{''.join(parts)}", shape


def qwen3_5_35b():
    text = {
        **{"hidden_size": 2048, "num_hidden_layers": 40, "vocab_size": 248320, "max_position_embeddings": 262144},
        **{"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attn_output_gate": True},
        **{"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "mlp_only_layers": []},
        **{"shared_expert_intermediate_size": 512, "mtp_num_hidden_layers": 1, "linear_num_value_heads": 32},
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
        "rope_parameters": {"mrope_section": [11, 11, 10], "rope_theta": 10000000, "partial_rotary_factor": 0.25},
    }
    every = {
        "{input,post_attention}_layernorm.weight": (2048,),
        "mlp.experts.down_proj": (256, 2048, 512),
        "mlp.experts.gate_up_proj": (256, 1024, 2048),
        "mlp.gate.weight": (256, 2048),
        "mlp.shared_expert.down_proj.weight": (2048, 512),
        "mlp.shared_expert.{gate,up}_proj.weight": (512, 2048),
        "mlp.shared_expert_gate.weight": (1, 2048),
    }
    recurrent = {
        "linear_attn.{A_log,dt_bias}": (32,),
        "linear_attn.conv1d.weight": (8192, 1, 4),
        "linear_attn.in_proj_{a,b}.weight": (32, 2048),
        "linear_attn.in_proj_qkv.weight": (8192, 2048),
        "linear_attn.in_proj_z.weight": (4096, 2048),
        "linear_attn.norm.weight": (128,),
        "linear_attn.out_proj.weight": (2048, 4096),
    }
    attending = {
        "self_attn.{q,k}_norm.weight": (256,),
        "self_attn.{k,v}_proj.weight": (512, 2048),
        "self_attn.o_proj.weight": (2048, 4096),
        "self_attn.q_proj.weight": (8192, 2048),
    }
    model = "model.language_model"
    tensors = [
        *spelt_out(model, range(40), every),
        *spelt_out(model, (layer for layer in range(40) if layer % 4 < 3), recurrent),
        *spelt_out(model, range(3, 40, 4), attending),
        (f"{model}.embed_tokens.weight", (248320, 2048)),
        (f"{model}.norm.weight", (2048,)),
        ("lm_head.weight", (248320, 2048)),
    ]
    config = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "tie_word_embeddings": False}
    others = ["model.visual.patch_embed.proj.weight", "mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"]
    return config | {"text_config": text}, dict(tensors), others


def gemma4_31b():
    text = {
        **{"hidden_size": 5376, "num_hidden_layers": 60, "vocab_size": 262144, "intermediate_size": 21504},
        **{"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4},
        **{"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "sliding_window": 1024},
        **{"enable_moe_block": False, "num_experts": None, "top_k_experts": None, "hidden_size_per_layer_input": 0},
        **{"final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision", "num_kv_shared_layers": 0},
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
    }
    every = {
        "{input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight": (5376,),
        "layer_scalar": (1,),
        "mlp.{gate,up}_proj.weight": (21504, 5376),
        "mlp.down_proj.weight": (5376, 21504),
    }
    sliding = {
        "self_attn.{q,k}_norm.weight": (256,),
        "self_attn.{k,v}_proj.weight": (4096, 5376),
        "self_attn.o_proj.weight": (5376, 8192),
        "self_attn.q_proj.weight": (8192, 5376),
    }
    full = {
        "self_attn.{q,k}_norm.weight": (512,),
        "self_attn.k_proj.weight": (2048, 5376),
        "self_attn.o_proj.weight": (5376, 16384),
        "self_attn.q_proj.weight": (16384, 5376),
    }
    model = "model.language_model"
    tensors = [
        *spelt_out(model, range(60), every),
        *spelt_out(model, (layer for layer in range(60) if layer % 6 < 5), sliding),
        *spelt_out(model, range(5, 60, 6), full),
        (f"{model}.embed_tokens.weight", (262144, 5376)),
        (f"{model}.norm.weight", (5376,)),
    ]
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "tie_word_embeddings": True, "text_config": text}
    return config, dict(tensors), ["model.vision_tower.std_bias", "model.embed_vision.embedding_projection.weight"]


def qwen3_30b():
    config = {
        **{"architectures": ["Qwen3MoeForCausalLM"], "tie_word_embeddings": False, "vocab_size": 151936},
        **{"hidden_size": 2048, "num_hidden_layers": 48, "intermediate_size": 6144, "mlp_only_layers": []},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "use_sliding_window": False},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    }
    experts = f"mlp.experts.{{{','.join(map(str, range(128)))}}}"
    every = {
        "{input,post_attention}_layernorm.weight": (2048,),
        experts + ".{gate,up}_proj.weight": (768, 2048),
        experts + ".down_proj.weight": (2048, 768),
        "mlp.gate.weight": (128, 2048),
        "self_attn.{q,k}_norm.weight": (128,),
        "self_attn.{k,v}_proj.weight": (512, 2048),
        "self_attn.o_proj.weight": (2048, 4096),
        "self_attn.q_proj.weight": (4096, 2048),
    }
    tables = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (151936, 2048))
    return config, dict(spelt_out("model", range(48), every)) | tables | {"model.norm.weight": (2048,)}, []


@pytest.mark.parametrize("published", [qwen3_5_35b, gemma4_31b, qwen3_30b])
def test_every_tensor_is_accounted_for(published, tmp_path):
    values, text_model, others = published()
    config = Config(values, published.__name__)
    files = SmallFiles(tmp_path)
    layout = read_layout(ModelFiles(config.origin, files, config, TokenizerFiles(files), None))
    refuse_unread(config, causal=True)
    tensors = StoredTensors(config.origin, layout, Index(text_model | dict.fromkeys(others, (1,))))
    used = tensors.architecture.shapes()
    if values["tie_word_embeddings"]:
        del used["head.weight"]
    assert sum(map(math.prod, used.values())) == sum(map(math.prod, text_model.values()))
