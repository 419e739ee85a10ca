"""131,072 tokens against float32 transformers, and memory that neither grows with a square nor decays."""

import gc
import os
import tracemalloc

import pytest
import safetensors.numpy
import torch
import transformers

from tests.support import long_context, tiny
from tests.support.operating import ASK, CHAT, eventually, in_process
from tests.support.servers import UNMASK, serving
from unmask.engine import Request
from unmask.model import Model

CONTEXT = 131_072
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": CONTEXT}


def write_sharp_model(folder, layers):
    """Its attention picks out a few tokens from anywhere, where a flat one would average any fault away."""
    weights = tiny.write_model(folder, num_hidden_layers=layers, **ONE_HEAD) / "model.safetensors"
    tensors = safetensors.numpy.load_file(weights)
    sharp = {name: tensor * 4 for name, tensor in tensors.items() if "q_proj" in name}
    safetensors.numpy.save_file(tensors | sharp, weights, {"format": "pt"})
    return folder


@torch.no_grad()
def last_logprobs(reference, tokens):
    """In a single layer keys and values depend on no other token, so the cache is filled in separate pieces."""
    cache, layer = transformers.DynamicCache(), reference.model.layers[0]
    ids, positions = torch.tensor([tokens]), torch.arange(len(tokens))[None]
    states = layer.input_layernorm(reference.model.embed_tokens(ids[:, :-1]))
    keys, values = layer.self_attn.k_proj(states)[:, None], layer.self_attn.v_proj(states)[:, None]
    turns = reference.model.rotary_emb(states, positions[:, :-1])
    cache.update(transformers.models.llama.modeling_llama.apply_rotary_pos_emb(keys, keys, *turns)[0], values, 0)
    return reference(ids[:, -1:], position_ids=positions[:, -1:], cache=cache).logits[0, 0].log_softmax(0)


def test_the_last_of_131072_tokens_sees_all_the_others(tmp_path, open_runtime):
    folder, prompt = write_sharp_model(tmp_path, layers=1), tiny.tokens(CONTEXT - 1)
    runtime = open_runtime(folder, weights="float32", threads=1)
    run, scores = runtime.backend.run, []

    def spared(segments):
        """Nothing depends on what the rows that are not read attend to, so they are spared the work."""
        for segment in segments:
            scores.append(len(segment.rows) * segment.rows[-1].kv_len)
            if not segment.logits_requests:
                segment.rows = [row._replace(kv_len=1) for row in segment.rows]
        return run(segments)

    runtime.backend.run = spared
    [entry] = Model(runtime).complete(prompt, logprobs=True, top_logprobs=20).logprobs
    tokens, logprobs = [top.token_id for top in entry.top], [top.logprob for top in entry.top]

    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert logprobs == pytest.approx(last_logprobs(reference, prompt)[tokens].tolist(), abs=0.01)
    other_past = tiny.tokens(CONTEXT // 2, seed=1) + prompt[CONTEXT // 2 :]
    assert logprobs != pytest.approx(last_logprobs(reference, other_past)[tokens].tolist(), abs=0.05)
    assert max(scores) <= 16 * CONTEXT


@pytest.mark.skipif(not os.environ.get("UNMASK_SLOW"), reason="it takes minutes; set UNMASK_SLOW=1")
def test_131072_tokens_through_two_layers_and_http(tmp_path):
    folder = write_sharp_model(tmp_path, layers=2)
    with serving(*UNMASK, "--model", str(folder), "--backend", "native", "--weights", "float32") as server:
        figures = long_context.fill(server, folder, tiny.tokens(CONTEXT - long_context.ANSWER_TOKENS))
    print(figures)
    assert figures["answer tokens that are float32's first choice"] == long_context.ANSWER_TOKENS
    assert figures["memory taken (MB)"] < 200


def test_logits_exist_for_a_few_rows_at_a_time(tmp_path, open_runtime):
    vocabulary, prompts = 50_000, [tiny.tokens(60, seed) for seed in range(8)]
    model = Model(open_runtime(tiny.write_model(tmp_path, vocab_size=vocabulary), threads=1))
    model.complete([9], max_tokens=1, echo=True, logprobs=True)
    tracemalloc.start()
    streams = [model.stream(prompt, max_tokens=1, echo=True, logprobs=True) for prompt in prompts]
    scored = [len(stream.reply().prompt_logprobs) for stream in streams]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scored == [60] * 8
    assert peak < 60 * vocabulary * 4


def test_the_same_request_many_times_over_leaves_nothing_behind(open_runtime):
    runtime = open_runtime(threads=1)
    with in_process(runtime) as http:

        def after(count):
            for turn in range(count):
                http.post(CHAT, json=ASK | {"stream": True, "diffusing": turn % 2 == 0}).raise_for_status()
                reply = http.post(CHAT, json=ASK).json()
            eventually(lambda: not runtime.engine.load().running)
            gc.collect()
            things = gc.get_objects()
            work = (reply["choices"], reply["timings"]["forward_passes"], runtime.engine.pool.resident)
            return work, len(things), sum(type(thing) is Request for thing in things)

        (work, objects, requests), (later_work, later_objects, later_jobs) = after(5), after(25)
    assert later_work == work
    assert later_jobs <= requests + 1
    assert later_objects - objects < 300  # a request makes thousands
