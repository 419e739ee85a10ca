"""DFlash's successors against their authors' code, and a model's multi-token head against transformers' layers.

A wrong drafter leaves the text right, so its logits and guesses are compared, and the passes counted.
"""

import copy
import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers

from tests.support import golden, tiny
from tests.support.fidelity import exactness
from tests.support.layered import FAMILIES, write_family
from tests.support.scripted import speak
from unmask.backends.cost import PassCost
from unmask.backends.interface import Segment, causal_rows
from unmask.backends.native import dflash
from unmask.backends.native.balance import Balancer
from unmask.backends.native.packed_model import pack_layer
from unmask.decoding.constraint import Constraint
from unmask.decoding.decoder import Budget, GenerationParams
from unmask.decoding.speculative.drafter import Drafter, DraftRequest
from unmask.errors import UnmaskError
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import find_denoiser
from unmask.loading.dflash import DFlash
from unmask.loading.multi_token import own_head
from unmask.model import Model

FOLDER = golden.FOLDER / "dflash"
SUCCESSORS = ["windowed", "dflash2", "dspark"]
PAGES = [2, 0, 1, 3, 5, 4, 6]


@pytest.fixture
def free_rows(monkeypatch):
    """A tiny model's rows would not be worth their time."""
    monkeypatch.setattr(PassCost, "__call__", lambda self, rows, *_: 1 + rows / 1000)


def slots_after(runtime, context, anchor):
    denoiser = runtime.engine.drafter.denoiser
    segment = Segment(PAGES, causal_rows(context, 0), [], hidden_layers=denoiser.hidden_layers)
    hidden_state = denoiser.observe(PAGES, 0, runtime.backend.run([segment])[0].states, [])
    return denoiser.denoise(PAGES, len(context), hidden_state, [anchor], 0)


@pytest.mark.parametrize("name", SUCCESSORS)
@pytest.mark.parametrize(
    ("backend", "weights", "tolerance"),
    [("native", "float32", 1e-4), ("torch", "float32", 1e-4), ("native", "int8", 0.12), ("native", "int4", 0.5)],
)
def test_the_authors_logits_and_draft(name, backend, weights, tolerance, open_runtime):
    forward, wanted = (
        golden.expected("dflash")["forward"],
        safetensors.numpy.load_file(FOLDER / "successors.safetensors"),
    )
    runtime = open_runtime(FOLDER / "target", denoiser=FOLDER / name, backend=backend, weights=weights, threads=1)
    token = forward["input_ids"][0]
    slots = slots_after(runtime, forward["context_ids"], token)
    logits = wanted[f"{name}.logits"]
    assert (slots[:, : logits.shape[1]] - logits).std() < tolerance * logits.std()
    if weights != "float32":
        return

    draft = []
    for slot in slots:
        _, [_, distribution] = runtime.engine.drafter.denoiser.refine(slot, None, [7, token], [[], []])
        token = max(distribution, key=distribution.get)
        draft.append((token, distribution[token]))
    tokens, probabilities = zip(*draft, strict=True)
    assert list(tokens) == wanted[f"{name}.draft"].tolist()
    if name == "dspark":
        np.testing.assert_allclose(probabilities, wanted["dspark.probabilities"], atol=1e-4)


def test_balancing_passes_through_the_convolutions(open_runtime, tmp_path, monkeypatch):
    """Rounding errors would hide a slip here, so the balanced weights are left in float32."""

    def pack_balanced(shape, index, read, packer, _):
        balancer = Balancer(shape, Checkpoint(FOLDER / "target").table("embed.weight"), packer._machine)
        return pack_layer(shape, index, read, packer, balancer)

    options = {"weights": "float32", "threads": 1}
    plain = open_runtime(FOLDER / "target", denoiser=FOLDER / "dflash2", **options)
    monkeypatch.setattr(dflash, "pack_layer", pack_balanced)
    balanced = open_runtime(FOLDER / "target", denoiser=golden.copy("dflash/dflash2", tmp_path), **options)
    first, second = (slots_after(runtime, tiny.tokens(30), 5) for runtime in (plain, balanced))
    assert 0 < np.abs(first - second).max() < 1e-3


@pytest.mark.parametrize("name", SUCCESSORS)
def test_they_change_no_bit_of_an_answer(name, open_runtime, free_rows):
    runtime = open_runtime(FOLDER / "target", denoiser=FOLDER / name, threads=1)
    assert exactness(runtime, [tiny.tokens(40), tiny.tokens(70)], 16) == {"answers": 16, "identical": 16}


def test_dflash_drafts_for_gemma_from_its_scaled_embedding(open_runtime, tmp_path, free_rows):
    sizes = {"hidden_size": 64, "vocab_size": 320, "num_hidden_layers": 4}
    write_family(tmp_path, "gemma 4, unified", **sizes, layer_types=["sliding_attention", "full_attention"] * 2)
    config = golden.copy("dflash/windowed", tmp_path) / "config.json"
    own = json.loads(config.read_text())["dflash_config"]
    assert own.pop("input_embedding_scale") == 64**0.5
    tiny.edit_json(config, dflash_config=own)
    stated, implied = (
        open_runtime(tmp_path, denoiser=folder, threads=1) for folder in (FOLDER / "windowed", config.parent)
    )
    np.testing.assert_array_equal(*(slots_after(runtime, tiny.tokens(30), 5) for runtime in (stated, implied)))
    assert exactness(implied, [tiny.tokens(70)], 12) == {"answers": 8, "identical": 8}


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type"),
        ("dspark", {"markov_rank": 0}, "markov_head.markov_w1"),
        ("dspark", {"draft_vocab_size": 100}, "draft_vocab_size"),
        ("dspark", {"target_layer_ids": [-1, 2]}, "target_layer_ids"),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
        ("dflash2", {"architectures": ["DFlashDraftModel"]}, "candidate_selector"),
        ("dflash2", {"attention_mode": "mla"}, "attention_mode"),
        ("windowed", {"sliding_window": 2}, "sliding_window"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, complaint, tmp_path):
    folder = golden.copy(f"dflash/{name}", tmp_path)
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(UnmaskError, match=complaint):
        find_denoiser(Checkpoint(FOLDER / "target"), folder)


def test_the_selectors_tables_are_found_under_their_published_names(tmp_path):
    path = golden.copy("dflash/dflash2", tmp_path) / "model.safetensors"
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file({name.replace("book.weight", "book"): own for name, own in tensors.items()}, path)
    found = DFlash(path.parent, Checkpoint(FOLDER / "target")).read("successor")
    np.testing.assert_array_equal(found, tensors["candidate_selector.successor_codebook.weight"].float())


@pytest.mark.parametrize("family", ["mistral", "qwen 3.5"])
def test_a_draft_model_must_be_able_to_go_back_to_any_token(family, open_runtime, tmp_path):
    write_family(tmp_path, family)
    with pytest.raises(UnmaskError, match="sliding windows or recurrent layers"):
        open_runtime(draft_model=tmp_path)


def test_dspark_knows_another_model_of_the_same_shape(tmp_path):
    tiny.write_model(tmp_path, "Qwen3", hidden_size=64, vocab_size=320, num_hidden_layers=4, head_dim=8)
    with pytest.raises(UnmaskError, match="made for another model"):
        find_denoiser(Checkpoint(tmp_path), FOLDER / "dspark")


def write_with_head(folder, family, agreeing=False):
    """Returns the head as a function of a text: the probabilities after each of its tokens and of some more.

    In an `agreeing` pair a token decides most of what follows it, so that the head is often right.
    """
    model = write_family(folder, family, tie_word_embeddings=False)
    text = model.get_decoder()
    config = copy.deepcopy(text.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    body = type(text)(config).eval()
    hidden = config.hidden_size
    own = {f"pre_fc_norm_{part}.weight": 0.2 * torch.randn(hidden) for part in ("embedding", "hidden")}
    own["fc.weight"] = 0.1 * torch.randn(hidden, 2 * hidden) + 30 * agreeing * torch.eye(hidden, 2 * hidden)
    with torch.no_grad():
        for weight in body.parameters():
            weight.normal_(0, 0.15)
        if agreeing:
            text.embed_tokens.weight *= 60
            model.lm_head.weight *= 2
    model.save_pretrained(folder)
    own |= {name: tensor for name, tensor in body.state_dict().items() if "embed_tokens" not in name}
    path = folder / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load_file(path) | {f"mtp.{n}": t for n, t in own.items()}, path)

    def normed(x, part):
        return torch.rms_norm(x, [hidden], 1 + own[f"pre_fc_norm_{part}.weight"], config.rms_norm_eps)

    @torch.no_grad()
    def after(tokens, more):
        states = text(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(more) + 1):
            embedded = text.embed_tokens(torch.tensor([tokens[1:] + more[:count]]))
            joined = torch.cat([normed(embedded, "embedding"), normed(states, "hidden")], dim=-1)
            last = body(inputs_embeds=joined @ own["fc.weight"].T).last_hidden_state[:, -1:]
            states = torch.cat([states, last], dim=1)
        return model.lm_head(last)[0, 0].softmax(0)

    return after


def check_probabilities(tree, text, anchored, after):
    """Of the nodes for which the text's repeats guess nothing. The model has seen all but one of `anchored` tokens."""
    paths = {tree[0]: []}
    checked = set()
    for node in tree[1:]:
        path = paths[node.parent]
        paths[node] = [*path, node.token]
        if (whole := [*text, *path]).count(whole[-1]) == 1:
            wanted = float(after(text[:anchored], whole[anchored:])[node.token])
            assert node.probability / node.parent.probability == pytest.approx(wanted, rel=2e-3)
            checked.add(node.parent)
    assert len(checked) > 1


@pytest.mark.parametrize("family", ["qwen 3.5", "qwen 3.5, experts"])
@pytest.mark.parametrize(("backend", "forced"), [("native", 0), ("native", 2), ("torch", 1)])
def test_each_node_of_the_heads_tree_has_the_references_probability(family, backend, forced, open_runtime, tmp_path):
    after = write_with_head(tmp_path, family, agreeing=True)
    runtime = open_runtime(tmp_path, backend=backend, weights="float32", threads=1)
    drafter, tokens = runtime.engine.drafter, list(range(10, 50))  # nothing repeats, so the context guesses nothing
    drafter.price = 0.01
    seen = tokens[: -1 - forced]
    state = drafter.start(GenerationParams(tokens, 9), tokens)
    segment = Segment(PAGES, causal_rows(seen, 0), [], hidden_layers=drafter.hidden_layers)
    states = runtime.backend.run([segment])[0].states
    state.observe(PAGES, 0, states[:25])
    state.observe(PAGES, 25, states[25:])
    [tree] = drafter.propose(
        [DraftRequest(state, PAGES, Budget(12, lambda rows: 1 + rows / 1000), Constraint(), 3, forced)]
    )

    check_probabilities(tree, tokens, len(seen) + 1, after)


def test_the_head_saves_passes_and_changes_no_bit(open_runtime, tmp_path, free_rows):
    write_with_head(tmp_path, "qwen 3.5", agreeing=True)
    with_head, without = open_runtime(tmp_path, threads=1), open_runtime(tmp_path, denoiser="none", threads=1)
    assert type(without.engine.drafter) is Drafter
    assert "multi-token head" in with_head.describe()[1]
    with_head.engine.drafter.price = 0.05
    assert exactness(with_head, [tiny.tokens(40), tiny.tokens(70)], 20) == {"answers": 16, "identical": 16}

    def passes(runtime, **settings):
        reply = Model(runtime).complete(tiny.tokens(9), max_tokens=40, ignore_eos=True, seed=1, **settings)
        return reply.timings.forward_passes

    assert passes(with_head) < 0.75 * passes(without)


def test_a_head_that_is_not_whole_is_done_without(open_runtime, tmp_path):
    write_with_head(tmp_path, "qwen 3.5")
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors["mtp.norm.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert "lack the tensor mtp.norm.weight" in open_runtime(tmp_path, threads=1).describe()[-1]


def write_with_assistant(folder, family, **changes):
    """Returns the assistant as a function of a text: the probabilities after it and some more tokens."""
    model = write_family(folder / "model", family)
    text = model.get_decoder()
    settings = tiny.SIZES | FAMILIES[family][1] | {"hidden_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}
    settings |= {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 2}
    settings |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    settings |= {"enable_moe_block": False, "use_double_wide_mlp": False} | changes
    config = transformers.Gemma4AssistantConfig(
        text_config=transformers.Gemma4TextConfig(**settings), backbone_hidden_size=text.config.hidden_size
    )
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    with torch.no_grad():
        for name, weight in assistant.state_dict().items():
            weight.normal_(0.3 if "q_norm" in name else weight.ndim == 1, 0.15)
        assistant.lm_head.weight *= 12  # sure enough of itself to draft a second token
    assistant.save_pretrained(folder / "assistant")

    @torch.no_grad()
    def after(tokens, more):
        seen = text(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
        shared = dict(seen.shared_kv_states)
        # Our window counts the row's own position, as the model's does.
        shared["sliding_attention"] = [
            own[:, :, 1 - settings["sliding_window"] :] for own in shared["sliding_attention"]
        ]
        state = seen.last_hidden_state[:, -1:]
        for token in [tokens[-1], *more]:
            joined = torch.cat([text.embed_tokens(torch.tensor([[token]])), state], dim=-1)
            output = assistant(
                inputs_embeds=joined, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=shared
            )
            state = output.last_hidden_state
        return output.logits[0, 0].softmax(0)

    return after


@pytest.mark.parametrize(
    ("family", "backend"), [("gemma 4, small", "native"), ("gemma 4, experts", "native"), ("gemma 4, small", "torch")]
)
def test_gemmas_assistant_drafts_as_transformers_does_from_a_window_that_has_slid(
    family, backend, open_runtime, tmp_path, free_rows
):
    after = write_with_assistant(tmp_path, family)
    options = {"draft_model": tmp_path / "assistant", "backend": backend, "weights": "float32", "threads": 1}
    runtime = open_runtime(tmp_path / "model", **options)
    drafter, drafts = runtime.engine.drafter, []
    drafter.price, propose = 0.001, drafter.propose

    def watched(requests):
        requests[0].state.grower._hits = requests[0].state.grower._promised  # it trusts them wholly
        trees = propose(requests)
        drafts.extend((list(request.state.tokens), tree) for request, tree in zip(requests, trees, strict=True))
        return trees

    drafter.propose = watched
    speak(runtime, "ABCDEFGHI")
    Model(runtime).complete(
        [3 + token % 9 for token in tiny.tokens(150)],
        max_tokens=9,
        temperature=0,
        ignore_eos=True,
    )
    text, tree = drafts[1]  # the first check brought the first state
    check_probabilities(tree, text, len(text), after)


def test_gemmas_assistant_changes_no_bit(open_runtime, tmp_path, free_rows):
    write_with_assistant(tmp_path, "gemma 4, small")
    runtime = open_runtime(tmp_path / "model", draft_model=tmp_path / "assistant", threads=1)
    runtime.engine.drafter.price = 0.01
    assert exactness(runtime, [tiny.tokens(40), tiny.tokens(90)], 16) == {"answers": 16, "identical": 16}


def test_gemmas_assistant_is_refused_beside_another_model_or_alone(open_runtime, tmp_path):
    write_with_assistant(tmp_path, "gemma 4, small", global_head_dim=24)
    with pytest.raises(UnmaskError, match="made for another"):
        open_runtime(tmp_path / "model", draft_model=tmp_path / "assistant")
    with pytest.raises(UnmaskError, match="pass it as --draft-model"):
        open_runtime(tmp_path / "assistant")


def test_the_head_is_found_in_a_gguf_file_that_was_converted_with_it(open_runtime, free_rows):
    """This file's head is a copy of its second layer, with ones before and after it. Norms are stored less 1."""
    runtime = open_runtime(golden.FOLDER / "gguf/qwen35.gguf", threads=1)
    head = own_head(runtime.checkpoint)
    for name in head.names:
        outer = 1 + ("norm" in name)
        wanted = runtime.checkpoint.read(name.replace(".0.", ".1.")) if "layers" in name else outer
        np.testing.assert_array_equal(head.read(name), wanted, err_msg=name)
    assert "multi-token head" in runtime.engine.drafter.description
    assert exactness(runtime, [tiny.tokens(40)], 8) == {"answers": 8, "identical": 8}
    assert own_head(Checkpoint(golden.FOLDER / "gguf/qwen35moe.gguf")) is None
