"""The published diffusion families against their own code's logits, and the traps in their files."""

import json

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch

from tests.support import golden, tiny
from unmask.backends.interface import PAGE, LogitsRequest, Segment, block_rows, causal_rows
from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import find_denoiser
from unmask.loading.dflash import DFlash
from unmask.loading.tokenizer import Tokenizer

BACKENDS = ["native", "torch"]
VOCABULARY = 320


@pytest.fixture
def open_backend(open_runtime):
    return lambda folder, backend, **options: (
        open_runtime(folder, backend=backend, weights="float32", threads=1, **options).backend
    )


def reading(rows, first_page=0, **options):
    pages = range(first_page, first_page + len(rows) // PAGE + 1)
    return Segment(pages, rows, [LogitsRequest(index) for index in range(len(rows))], top=VOCABULARY, **options)


def logprobs(output):
    return np.array([[logprob for _, logprob in sorted(sample.top)] for sample in output.samples])


def reference_rows(forward):
    context, tokens = forward.get("context_ids", []), forward["input_ids"]
    block = forward["block_length"] or len(tokens)
    blocks = (block_rows(tokens[at : at + block], len(context) + at) for at in range(0, len(tokens), block))
    return causal_rows(context, 0) + [row for rows in blocks for row in rows]


def assert_same_logits(got, wanted, atol):
    """A readout holds logits less their log-sum, so each row is put back on the reference's level."""
    np.testing.assert_allclose(got + np.logaddexp.reduce(wanted, axis=1, keepdims=True), wanted, rtol=0, atol=atol)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", golden.MODELS)
def test_logits_match_the_reference_alone_and_beside_a_longer_text(name, backend, open_backend):
    forward, stored = golden.expected(name)["forward"], golden.logits(name)
    wanted = np.concatenate([stored[key] for key in ("causal_logits", "logits") if key in stored])
    backend, rows = open_backend(golden.FOLDER / name, backend, variant=golden.MODELS[name]), reference_rows(forward)
    neighbour = reading(block_rows(tiny.tokens(len(rows) + 19), 0), first_page=4)
    for segments in ([reading(rows)], [neighbour, reading(rows)]):
        assert_same_logits(logprobs(backend.run(segments)[-1]), wanted, forward["atol"])


@pytest.mark.parametrize("name", golden.MODELS)
def test_a_family_knows_its_mask_its_shift_and_its_ends(name):
    checkpoint, expected = Checkpoint(golden.FOLDER / name, golden.MODELS[name]), golden.expected(name)
    diffusion = checkpoint.architecture.diffusion
    attention = {"full": "full", "block_causal": "blocks", "causal_context_then_block": "causal"}
    assert (diffusion.mask, diffusion.shifted) == (expected["special_ids"]["mask"], expected["logit_shift"])
    assert diffusion.attention == attention[expected["forward"]["attention"]]
    declared = {316} if name == "fast-dllm-v2" else set()  # in a generation config that its sampler never reads
    assert checkpoint.end_tokens == set(expected["stop_ids"]) | declared
    assert {"add_generation_prompt": True, **checkpoint.template_defaults} == expected["chat_template_kwargs"]


@pytest.mark.parametrize("name", golden.MODELS)
def test_a_conversation_becomes_the_references_prompt(name):
    tokenizer = Tokenizer(Checkpoint(golden.FOLDER / name, golden.MODELS[name]))
    chats = [prompt for prompt in golden.expected(name)["prompts"] if "messages" in prompt]
    assert chats
    assert [tokenizer.encode_chat(chat["messages"]) for chat in chats] == [chat["input_ids"] for chat in chats]


def test_a_template_may_mark_the_assistants_words(model_copy):
    marked = "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}!{% endfor %}"
    (model_copy / "chat_template.jinja").write_text(marked)
    assert Tokenizer(Checkpoint(model_copy)).template.render([{"role": "assistant", "content": "Hi"}]) == "Hi!"


@pytest.mark.parametrize("backend", BACKENDS)
def test_nemotrons_adapter_acts_as_if_merged_and_only_where_asked(backend, tmp_path, open_backend):
    adapted, merged = (golden.copy("nemotron-diffusion", tmp_path, name) for name in ("adapted", "merged"))
    lora, tensors = golden.add_adapter(adapted), safetensors.torch.load((merged / "model.safetensors").read_bytes())
    for layer in range(2):
        name = f"encoder.layers.{layer}.self_attn.o_proj"
        a, b = (torch.tensor(lora[f"base_model.model.{name}.lora_{side}.weight"]) for side in "AB")
        tensors[f"{name}.weight"] = (tensors[f"{name}.weight"] + 16 / 4 * b @ a).float()
    safetensors.torch.save_file(tensors, merged / "model.safetensors")

    rows = block_rows(tiny.tokens(40), 0)
    off, on = open_backend(adapted, backend).run([reading(rows), reading(rows, 2, adapted=True)])
    for output, folder in ((off, golden.FOLDER / "nemotron-diffusion"), (on, merged)):
        wanted = open_backend(folder, backend).run([reading(rows, adapted=True)])[0]
        np.testing.assert_allclose(logprobs(output), logprobs(wanted), atol=1e-3)
    assert np.abs(logprobs(on) - logprobs(off)).max() > 1


@pytest.mark.parametrize("name", ["dream", "a2d-qwen3-mdlm"])
def test_a_tokenizer_is_built_from_the_older_files(name, tmp_path):
    folder = golden.copy(name, tmp_path)
    (folder / "tokenizer.json").unlink()
    (folder / "merges.txt").write_bytes(b"\xef\xbb\xbf" + (folder / "merges.txt").read_bytes().replace(b"\n", b"\r\n"))
    published, bare = (Checkpoint(source, golden.MODELS[name]) for source in (golden.FOLDER / name, folder))
    wanted, built = (tokenizers.Tokenizer.from_str(each.tokenizer_text()) for each in (published, bare))
    pieces = [
        " the",
        "user",
        "'LL",
        "\r\n",
        "  ",
        "2048",
        "é",
        "e\u0301",
        "水",
        "<|mask|>",
        "<think>",
        "<|im_end|>",
        "#",
    ]
    for seed in range(50):
        text = "".join(np.random.default_rng(seed).choice(pieces, 12))
        assert built.encode(text).ids == (ids := wanted.encode(text).ids)
        assert built.decode(ids) == wanted.decode(ids)
    assert (bare.architecture, bare.end_tokens) == (published.architecture, published.end_tokens)


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [("merges.txt", "#version: 0.2\nu s\n", "cut short"), ("added_tokens.json", '{"a": Infinity}', "added tokens")],
)
def test_older_tokenizer_files_that_are_damaged(file, content, complaint, tmp_path):
    folder = golden.copy("dream", tmp_path)
    (folder / "tokenizer.json").unlink()
    (folder / file).write_text(content)
    with pytest.raises(UnmaskError, match=complaint):
        Tokenizer(Checkpoint(folder))


@pytest.mark.parametrize(
    ("name", "called", "variant", "preset"),
    [
        ("a2d-qwen3-mdlm", "Qwen3-0.6B-diffusion-BD3LM-v0.1", None, "bd3lm"),
        ("a2d-qwen3-mdlm", "Qwen3-0.6B-diffusion-bd3lm-v0.1", "mdlm", "mdlm"),
        ("llada2-moe", "LLaDA2.1-mini", None, "llada2.1"),
        ("llada2-moe", "tuned", None, "llada2.0"),
        ("llada2-moe", "tuned", "2.1", "llada2.1"),
    ],
)
def test_a_variant_is_the_users_word_or_else_the_names(name, called, variant, preset, tmp_path):
    assert Checkpoint(golden.copy(name, tmp_path, called), variant).architecture.diffusion.preset == preset


@pytest.mark.parametrize(
    ("name", "variant", "complaint"),
    [
        ("a2d-qwen3-mdlm", None, "pass --variant mdlm or --variant bd3lm"),
        ("llada2-moe", "mdlm", "no variant mdlm; pass --variant 2.0 or"),
        ("llada", "2.1", "has no variants"),
    ],
)
def test_a_variant_that_is_missing_or_out_of_place(name, variant, complaint, tmp_path):
    with pytest.raises(UnmaskError, match=complaint):
        Checkpoint(golden.copy(name, tmp_path), variant)


@pytest.mark.parametrize(("called", "block"), [("SDAR-8B-Chat", 4), ("SDAR-8B-Chat-b32", 32)])
def test_sdar_as_it_was_first_published(called, block, tmp_path):
    folder = golden.copy("sdar", tmp_path, called)
    tiny.edit_json(folder / "config.json", block_size=None, mask_token_id=None)
    (folder / "generation_config.json").unlink()
    checkpoint = Checkpoint(folder)
    assert (checkpoint.architecture.diffusion.block, checkpoint.architecture.diffusion.mask) == (block, 319)
    assert checkpoint.end_tokens == {316, 318}


def test_a2d_on_qwen2_with_a_head_stored_though_tied(tmp_path):
    folder = golden.copy("dream", tmp_path)
    changes = {"architectures": ["A2DQwen2LMHeadModel"], "tie_word_embeddings": True, "mask_token_id": None}
    tiny.edit_json(folder / "config.json", **changes)
    checkpoint = Checkpoint(folder, "bd3lm")
    assert (checkpoint.tied, checkpoint.architecture.diffusion.mask) == (True, 308)
    assert checkpoint.architecture.biased == {"q", "k", "v"}


def test_dreams_context_is_what_it_was_trained_for():
    assert Checkpoint(golden.FOLDER / "dream").architecture.context == 2048


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("llada", {"architectures": ["LLaDAMoEModel"]}, "unsupported architecture, LLaDAMoEModel"),
        ("llada", {"alibi": True}, "alibi"),
        ("llada", {"scale_logits": True}, "scale_logits"),
        ("llada", {"layer_norm_type": "gemma_rms"}, "layer_norm_type"),
        ("llada", {"rope": None}, "sets rope to False"),
        ("llada", {"activation_type": "gelu"}, "activation_type"),
        ("llada", {"d_model": -1}, "d_model"),
        ("llada", {"mask_token_id": 320}, "mask_token_id"),
        ("llada", {"n_layers": 3}, "lack the tensor model.transformer.blocks.2"),
        ("llada", {"quantization": {"bits": 4}}, "pre-quantised"),
        ("dream", {"use_mrope": True}, "use_mrope"),
        ("dream", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llada2-moe", {"expert_capacity": 48}, "expert_capacity"),
        ("llada2-moe", {"score_function": "softmax"}, "score_function"),
        ("llada2-moe", {"rotary_dim": 16}, "rotary_dim"),
        ("llada2-moe", {"n_group": 5}, "n_group"),
        ("llada2-moe", {"num_experts": 10**7}, "num_experts"),
        ("llada2-moe", {"num_experts_per_tok": 13}, "num_experts_per_tok"),
        ("llada2-moe", {"use_qk_norm": False}, "unexpected tensor, model.layers.0.attention.key_layernorm"),
        ("llada2-moe", {"num_key_value_heads": 1}, r"query_key_value.weight has the shape \(128, 64\), not \(96, 64\)"),
        ("sdar", {"architectures": ["SDARMoeForCausalLM"]}, "SDARMoeForCausalLM"),
        ("fast-dllm-v2", {"bd_size": 0}, "bd_size"),
        ("nemotron-diffusion", {"sliding_window": 16}, "sliding_window"),
        ("nemotron-diffusion", {"dlm_paradigm": "autoregressive"}, "dlm_paradigm"),
        ("nemotron-diffusion", {"mask_token_id": -1}, "mask_token_id"),
        ("dflash/draft", {}, "pass it as --denoiser"),
    ],
)
def test_a_config_that_changes_the_maths_is_refused_by_name(name, changes, complaint, tmp_path):
    tiny.edit_json(golden.copy(name, tmp_path) / "config.json", **changes)
    with pytest.raises(UnmaskError, match=complaint):
        Checkpoint(tmp_path / "copy")


@pytest.mark.parametrize("name", [*golden.MODELS, "dflash/draft"])
def test_any_value_in_any_key_loads_or_gets_a_sentence(name, tmp_path):
    folder, model = golden.copy(name, tmp_path), Checkpoint(golden.FOLDER / "dflash/target")
    clean, refused = json.loads((folder / "config.json").read_text()), 0
    random, values = np.random.default_rng(0), [None, -1, 0, 1, 3, 0.5, 1e300, 10**30, True, "x", [], [[]], {"a": 1}]
    for key in clean:
        for index in random.choice(len(values), 3, replace=False):
            (folder / "config.json").write_text(json.dumps(clean | {key: values[index]}))
            try:
                _ = (
                    Checkpoint(folder, golden.MODELS[name]).end_tokens
                    if name in golden.MODELS
                    else DFlash(folder, model)
                )
            except UnmaskError:
                refused += 1
    assert refused > 10


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"use_dora": True}, "use_dora"), ({"r": 8}, "lora_A.weight has the shape"), ({"peft_type": "IA3"}, "IA3")],
)
def test_an_adapter_of_another_kind_is_refused(changes, complaint, tmp_path):
    golden.add_adapter(golden.copy("nemotron-diffusion", tmp_path), **changes)
    with pytest.raises(UnmaskError, match=complaint):
        Checkpoint(tmp_path / "copy")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"num_target_layers": 36}, "made for another model: its num_target_layers is 36"),
        ({"architectures": ["Eagle3DraftModel"]}, "Eagle3DraftModel"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"dflash_config": {"mask_token_id": 319, "causal_head": True}}, "causal_head"),
        ({"dflash_config": {"mask_token_id": 319, "target_layer_ids": [0, 4]}}, "target_layer_ids"),
        ({"dflash_config": {"mask_token_id": 319, "target_layer_ids": [0]}}, "fc.weight has the shape"),
    ],
)
def test_a_dflash_denoiser_that_does_not_fit(changes, complaint, tmp_path):
    tiny.edit_json(golden.copy("dflash/draft", tmp_path) / "config.json", **changes)
    with pytest.raises(UnmaskError, match=complaint):
        find_denoiser(Checkpoint(golden.FOLDER / "dflash/target"), tmp_path / "copy")


def test_a_diffusion_model_takes_no_denoiser():
    with pytest.raises(UnmaskError, match="cannot check a denoiser"):
        find_denoiser(Checkpoint(golden.FOLDER / "llada"), golden.FOLDER / "dflash/draft")


@pytest.mark.parametrize(("name", "thinks"), [("SDAR-8B-Chat", False), ("SDAR-30B-A3B-Sci", True)])
def test_sdar_has_a_switch_for_thinking_only_where_it_was_trained_to(name, thinks, tmp_path):
    folder = golden.copy("sdar", tmp_path, name)
    (folder / "chat_template.jinja").write_text("{% if enable_thinking is false %}<think></think>{% endif %}")
    template = Tokenizer(Checkpoint(folder)).template
    assert template.mentions("enable_thinking") == thinks
    assert template.render([], enable_thinking=False) == "<think></think>" * thinks
