"""Each family's decoder writes the tokens of that family's reference sampler."""

import numpy as np
import pytest

from tests.support.golden import FOLDER, add_adapter, copy, expected, logits
from unmask.backends.cost import PassCost
from unmask.backends.interface import Segment, causal_rows
from unmask.model import Model

BACKENDS = ["native", "torch"]
SCORES = {"probability": "confidence", "negative_entropy": "entropy", "margin": "margin"}


def canvas_request(run):
    """For the families whose runs share one vocabulary of settings."""
    reference = run["settings"]
    asked = {name: reference.get(name) for name in ("block_length", "threshold", "cache", "editing_threshold")}
    asked["editing_steps"] = reference.get("max_post_steps")
    if reference["mode"] == "fixed":
        asked |= {"steps_per_block": len(reference["tokens_per_step"]), "score": SCORES[reference["score"]]}
    if reference["cache"] != "exact":
        asked["canvas_length"] = reference["gen_length"]
    if reference.get("borrowed_sampler"):
        asked |= {"grid": "prompt_start"} if reference["block_grid"] == "position_zero" else {"schedule": "rounded"}
    return {"diffusion": asked}


def sdar_request(run):
    reference = run["settings"]
    asked = {
        "low_confidence_dynamic": {},
        "low_confidence_static": {"steps_per_block": 4},
        "sequential": {"steps_per_block": 4, "score": "leftmost"},
    }[reference["remasking_strategy"]]
    return {"diffusion": asked, "temperature": reference["top_k"], "top_k": reference["top_k"]}


def fast_dllm_request(run):
    reference = run["settings"]
    return {
        "diffusion": {"threshold": reference["threshold"], "cache": "dual" if reference["use_block_cache"] else None}
    }


def nemotron_request(run):
    reference = run["settings"]
    if reference["method"] == "generate":
        return {"decoding": "diffusion", "diffusion": {"threshold": reference["threshold"] or 1}}
    return {"decoding": "plain" if reference["method"] == "ar_generate" else "verified"}


# A folder, its variant, and how its runs are asked for.
FAMILIES = [
    ("llada", None, canvas_request),
    ("dream", None, canvas_request),
    ("a2d-qwen3-mdlm", "mdlm", canvas_request),
    ("a2d-qwen3-bd3lm", "bd3lm", canvas_request),
    ("llada2-moe", "2.0", canvas_request),
    ("llada2-moe", "2.1", canvas_request),
    ("sdar", None, sdar_request),
    ("fast-dllm-v2", None, fast_dllm_request),
    ("nemotron-diffusion", None, nemotron_request),
]


def passes_needed(run, output):
    """Denoising passes, but for those that commit nothing or only what lies past the budget."""
    if "edits" in output:
        return output["forwards"]
    return max(output["committed_at"]) + 1 - (run["settings"]["tokens_per_step"] or []).count(0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("family", "variant", "request_for"), FAMILIES)
def test_the_references_tokens_alone_and_beside_a_longer_request(family, variant, request_for, backend, open_runtime):
    golden = expected(family)
    model = Model(open_runtime(FOLDER / family, variant=variant, backend=backend, weights="float32", threads=1))
    prompts = [prompt["input_ids"] for prompt in golden["prompts"]]
    runs = [run for run in golden["runs"] if ("editing_threshold" in run["settings"]) == (variant == "2.1")]
    assert runs

    def begin(run, index):
        settings = {"temperature": 0, "ignore_eos": True, "max_tokens": len(run["outputs"][index]["output_ids"])}
        return model.stream(prompts[index], **settings | request_for(run))

    cases = [(run, index) for run in runs for index in range(len(prompts))]
    alone = [begin(*case).reply() for case in cases]
    with model.stream(prompts[2] + prompts[1], ignore_eos=True):
        together = [stream.reply() for stream in [begin(*case) for case in cases]]

    for (run, index), *replies in zip(cases, alone, together, strict=True):
        output = run["outputs"][index]
        for reply in replies:
            assert reply.token_ids == output["output_ids"], (run["name"], index)
            if "committed_at" in output:
                assert reply.timings.forward_passes == passes_needed(run, output), (run["name"], index)


@pytest.fixture
def free_rows(monkeypatch):
    """As on a GPU, for which the references draft. A tiny model's rows would not be worth their time."""
    monkeypatch.setattr(PassCost, "__call__", lambda self, rows, *_: 1 + rows / 1000)


def first_guesses(output):
    """For each cycle of a reference's run: how many tokens were settled before it, and the block that it checked."""
    return zip(np.cumsum([1, *output["acceptance_lengths"]]).tolist(), output["verified_blocks"], strict=False)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nemotron_drafts_as_its_reference_does(backend, open_runtime, free_rows):
    golden = expected("nemotron-diffusion")
    runtime = open_runtime(FOLDER / "nemotron-diffusion", backend=backend, weights="float32", threads=1)
    drafts, run = {}, runtime.backend.run

    def watched(segments):
        (segment,), (output,) = segments, run(segments)
        if segment.adapted:
            drafts[segment.rows[0].slot] = [segment.rows[0].token, *(sample.token for sample in output.samples)]
        return [output]

    runtime.backend.run = watched
    prompt, output = golden["prompts"][1]["input_ids"], golden["runs"][1]["outputs"][1]
    reply = Model(runtime).complete(prompt, temperature=0, max_tokens=32)
    wanted = {len(prompt) + settled - 1: block for settled, block in first_guesses(output)}
    shared = drafts.keys() & wanted.keys()
    assert len(shared) >= 3
    assert all(drafts[slot] == wanted[slot] for slot in shared)
    assert reply.timings.forward_passes < output["forward_passes"]


@pytest.mark.parametrize("held", [{}, {"structured_outputs": {"regex": r"([a-z]{3}, and ){4}"}}])
def test_published_denoisers_change_no_answer_at_any_temperature(held, open_runtime, free_rows, tmp_path):
    add_adapter(adapted := copy("nemotron-diffusion", tmp_path))
    dflash = FOLDER / "dflash"
    for runtime in (open_runtime(adapted, threads=1), open_runtime(dflash / "target", denoiser=dflash / "draft")):
        plain, verified = (
            Model(runtime).complete("Hi!", decoding=decoding, max_tokens=40, temperature=0.7, seed=1, **held)
            for decoding in ("plain", "verified")
        )
        assert verified.token_ids == plain.token_ids


@pytest.mark.parametrize("backend", BACKENDS)
def test_dflash_drafts_as_its_reference_does(backend, open_runtime, free_rows):
    """A wrong denoiser leaves the text right, so its logits and guesses are compared, and the passes counted."""
    golden, folder = expected("dflash"), FOLDER / "dflash"
    options = {"denoiser": folder / "draft", "backend": backend, "weights": "float32", "threads": 1}
    runtime = open_runtime(folder / "target", **options)
    denoiser, pages = runtime.engine.drafter.denoiser, range(5)

    def logits_after(text):
        segment = Segment(pages, causal_rows(text[:-1], 0), [], hidden_layers=denoiser.hidden_layers)
        hidden_state = denoiser.observe(pages, 0, runtime.backend.run([segment])[0].states, text[1:])
        return denoiser.denoise(pages, len(text) - 1, hidden_state, text[-1:], 0)

    forward = golden["forward"]
    wanted = logits("dflash")["logits"][1:]
    np.testing.assert_allclose(
        logits_after(forward["context_ids"] + forward["input_ids"][:1]), wanted, atol=forward["atol"]
    )

    cases = list(zip((prompt["input_ids"] for prompt in golden["prompts"]), golden["runs"][0]["outputs"], strict=True))
    for prompt, output in cases:
        for settled, block in first_guesses(output):
            assert logits_after(prompt + output["output_ids"][:settled]).argmax(axis=1).tolist() == block[1:]
    for prompt, output in cases:
        reply = Model(runtime).complete(prompt, temperature=0, max_tokens=40)
        assert reply.token_ids == output["output_ids"]
        assert reply.timings.forward_passes <= len(output["acceptance_lengths"])
