"""The networks that transformers runs for us, against transformers on its own."""

import base64
import io
import json
import re
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.models.diffusion_gemma import generation_diffusion_gemma as generation

import unmask
from tests.support import tiny
from unmask.backends.interface import LogitsRequest, Sampling, Segment, block_rows, causal_rows
from unmask.backends.torch.pictures import MAX_BYTES, decode_images
from unmask.backends.torch.sampling import _signed, gumbel
from unmask.decoding.diffusion.renoising import Renoising, noise
from unmask.errors import RequestError

VOCABULARY, CANVAS, STEPS = 320, 16, 12
IMAGE = 261
GEMMA_TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)


def randomised(model, scale):
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if "norm" in name.lower() or "scal" in name.rsplit(".", 1)[1]:
                weight.uniform_(0.6, 1.4)
            elif weight.isfinite().all():
                weight.normal_(0, scale)
    return model.eval()


def write_tokenizer(folder, model_folder, extra, **config):
    tokenizer = tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(extra)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_masked_lm(folder, family, model_folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 70}
    sizes |= {"hidden_dim" if family == "DistilBert" else "intermediate_size": 48, "vocab_size": VOCABULARY}
    model = getattr(transformers, f"{family}ForMaskedLM")(getattr(transformers, f"{family}Config")(**sizes))
    randomised(model, 0.2).save_pretrained(folder)
    write_tokenizer(folder, model_folder, ["</s>", "<mask>"] if "Roberta" in family else ["[SEP]", "[MASK]"])
    return model


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta", "XLMRoberta"])
def test_masked_models_match_transformers_up_to_their_last_position(family, tmp_path, model_folder, open_runtime):
    model = write_masked_lm(tmp_path, family, model_folder)
    runtime = open_runtime(tmp_path, backend="auto", threads=1)
    diffusion = runtime.backend.architecture.diffusion
    assert (diffusion.closing, diffusion.mask, runtime.context) == ((259,), 260, 68 if "Roberta" in family else 70)

    texts = [tiny.tokens(length, seed=length) for length in (9, runtime.context, 15)]
    segments = [
        Segment([], block_rows(text, 0), [LogitsRequest(3), LogitsRequest(len(text) - 1)], top=VOCABULARY)
        for text in texts
    ]
    for text, output in zip(texts, runtime.backend.run(segments), strict=True):
        wanted = model(torch.tensor([text])).logits[0, [3, -1]].log_softmax(-1).detach()
        got = [[logprob for _, logprob in sorted(sample.top)] for sample in output.samples]
        np.testing.assert_allclose(got, wanted, atol=1e-4)


NORM = "bert.embeddings.LayerNorm.weight"


@pytest.mark.parametrize(
    ("tensors", "config", "complaint"),
    [
        ({NORM: None}, {}, f"lack the tensor {NORM}"),
        ({NORM: torch.ones(31)}, {}, r"LayerNorm.weight has the shape \(31,\), not \(32,\)"),
        ({NORM: torch.ones(32, dtype=torch.int8)}, {}, "holds I8"),
        ({"classifier.weight": torch.ones(2)}, {}, "unexpected tensor, classifier.weight"),
        ({}, {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({}, {"hidden_act": "nonesuch"}, "cannot be used .*nonesuch"),
    ],
)
def test_what_transformers_would_let_pass_is_refused(tensors, config, complaint, tmp_path, model_folder):
    write_masked_lm(tmp_path, "Bert", model_folder)
    stored = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes()) | tensors
    safetensors.torch.save_file({k: v for k, v in stored.items() if v is not None}, tmp_path / "model.safetensors")
    tiny.edit_json(tmp_path / "config.json", **config)
    with pytest.raises(unmask.UnmaskError, match=complaint):
        unmask.load(tmp_path)


def test_a_config_cannot_choose_the_code_that_runs(tmp_path, model_folder, open_runtime):
    write_masked_lm(tmp_path, "Bert", model_folder)
    tiny.edit_json(tmp_path / "config.json", attn_implementation="nonesuch", _attn_implementation="nonesuch")
    assert (
        open_runtime(tmp_path, backend="auto", threads=1)
        .backend.run([Segment([], block_rows([5], 0), [LogitsRequest(0)])])[0]
        .samples
    )


@pytest.fixture(scope="module")
def gemma_files(tmp_path_factory, model_folder):
    """Transformers' model, and ours on the same weights."""
    torch.manual_seed(0)
    text = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
    text |= {"num_experts": 4, "top_k_experts": 2, "num_hidden_layers": 2, "max_position_embeddings": 512}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "global_head_dim": 32}
    text |= {"num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    vision = {"model_type": "gemma4_vision", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
    marks = {"boi_token_id": IMAGE - 2, "eoi_token_id": IMAGE - 1, "image_token_id": IMAGE}
    config = transformers.DiffusionGemmaConfig(canvas_length=CANVAS, text_config=text, vision_config=vision, **marks)
    model = randomised(transformers.DiffusionGemmaForBlockDiffusion(config), 0.15)
    # Random weights never make up their mind, and blow up rounding errors from step to step. These are tamer.
    model.model.decoder.self_conditioning.down_proj.weight.data *= 0.15
    for layer in model.model.decoder.layers:
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm, layer.self_attn.q_norm):
            norm.weight.data *= 0.4
    model.generation_config = generation.DiffusionGemmaGenerationConfig(
        max_denoising_steps=STEPS,
        sampler_config=generation.EntropyBoundSamplerConfig(4.0),
        t_min=0.3,
        t_max=0.9,
        confidence_threshold=0.3,
    )
    folder = tmp_path_factory.mktemp("gemma")
    model.save_pretrained(folder)
    write_tokenizer(folder, model_folder, ["<|image>", "<image|>", "<|image|>"], chat_template=GEMMA_TEMPLATE)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"max_soft_tokens": 70}}))
    return model, folder


@pytest.fixture(scope="module")
def gemma(gemma_files):
    model, folder = gemma_files
    with unmask.load(folder, backend="torch", device="cpu", threads=1) as ours:
        yield model, ours


@pytest.fixture(scope="module")
def native_gemma(gemma_files):
    model, folder = gemma_files
    with unmask.load(folder, backend="native", weights="float32", threads=2) as ours:
        yield model, ours


def generate_with_our_draws(model, prompt, seed, canvases, monkeypatch, **inputs):
    """Transformers' own loop, with its two sources of randomness replaced. Returns the tokens and the passes."""
    sampling, now = Sampling(seed=seed), {"start": len(prompt) - CANVAS, "step": 0, "noise due": False, "passes": 0}

    def randint(**_):
        if not now["noise due"]:  # then this is no renoising, but a new canvas
            now.update(start=now["start"] + CANVAS, step=0)
        now["noise due"] = False
        return torch.tensor([noise(sampling, range(now["start"], now["start"] + CANVAS), now["step"], VOCABULARY)])

    def multinomial(probabilities, num_samples):
        keys = torch.tensor([_signed(sampling.key(now["start"] + at, now["step"])) for at in range(CANVAS)])
        now.update({"step": now["step"] + 1, "passes": now["passes"] + 1, "noise due": True})
        return (probabilities.log() + gumbel(keys, VOCABULARY)).argmax(dim=1, keepdim=True)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "randint", randint)
        patch.setattr(torch, "multinomial", multinomial)
        output = model.generate(torch.tensor([prompt]), max_new_tokens=canvases * CANVAS, eos_token_id=None, **inputs)
    return output.sequences[0, len(prompt) :].tolist(), now["passes"]


def picture(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def url_of(image, kind="PNG", **options):
    if not isinstance(image, bytes):
        image.save(file := io.BytesIO(), kind, **options)
        image = file.getvalue()
    return f"data:image/{kind.lower()};base64,{base64.b64encode(image).decode()}"


def asking_about(*images):
    parts = [{"type": "image_url", "image_url": {"url": url_of(image)}} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


@pytest.mark.parametrize("loaded", ["gemma", "native_gemma"])
def test_gemma_writes_what_transformers_does_alone_and_in_a_batch(loaded, request, monkeypatch):
    model, ours = request.getfixturevalue(loaded)
    prompts = [tiny.tokens(length, seed=length) for length in (3, 20, 150)]
    wanted = [generate_with_our_draws(model, prompt, seed, 3, monkeypatch) for seed, prompt in enumerate(prompts)]
    assert min(passes for _, passes in wanted) < 3 * STEPS
    assert len({token for tokens, _ in wanted for token in tokens}) > 20

    settings = {"max_tokens": 3 * CANVAS, "temperature": 1, "ignore_eos": True}
    for seed, (prompt, (tokens, passes)) in enumerate(zip(prompts, wanted, strict=True)):
        reply = ours.complete(prompt, seed=seed, **settings)
        assert (reply.token_ids, reply.timings.forward_passes) == (tokens, passes + 2)  # two canvases were encoded
    with ThreadPoolExecutor(3) as pool:
        together = pool.map(lambda seed: ours.complete(prompts[seed], seed=seed, **settings).token_ids, range(3))
    assert list(together) == [tokens for tokens, _ in wanted]


def test_gemma_sees_images_as_transformers_does(gemma, monkeypatch):
    (model, ours), images = gemma, [picture(90, 60), picture(30, 100, seed=1)]
    made = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70)(images, return_tensors="pt")
    spans = "".join(f"<|image>{'<|image|>' * int(n)}<image|>" for n in made.pop("num_soft_tokens_per_image"))
    prompt = ours._runtime.tokenizer.encode(f"<|im_start|>user\n{spans}What is it?<|im_end|>\n<|im_start|>assistant\n")
    kinds = (torch.tensor([prompt]) == IMAGE).long()
    wanted, _ = generate_with_our_draws(model, prompt, 5, 2, monkeypatch, mm_token_type_ids=kinds, **made)

    settings = {"max_tokens": 2 * CANVAS, "temperature": 1, "ignore_eos": True, "seed": 5}
    assert ours.chat(asking_about(*images), **settings).token_ids == wanted
    # The same tokens stand for these, so a shared prefix would give the same answer.
    assert ours.chat(asking_about(picture(90, 60, seed=2), images[1]), **settings).token_ids != wanted


def test_gemmas_logits_match_over_two_steps_after_a_prompt_read_in_slices(gemma):
    (model, ours), image, canvas = gemma, picture(60, 40), tiny.tokens(CANVAS, seed=1)
    backend, pages = ours._runtime.backend, [200, 203, 201, 202]
    prompt, images = backend.place_images([*tiny.tokens(11), IMAGE, *tiny.tokens(5)], [url_of(image)])
    for start, stop in ((0, 7), (7, len(prompt) - 2), (len(prompt) - 2, len(prompt))):
        backend.run([Segment(pages, causal_rows(prompt[start:stop], start), [], images=images)])

    made = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70)(image, return_tensors="pt")
    del made["num_soft_tokens_per_image"]
    text = torch.tensor([prompt])
    with torch.no_grad():
        cache = model.model.encoder(text, mm_token_type_ids=(text == IMAGE).long(), **made).cache
    rows, logits_requests = block_rows(canvas, len(prompt)), [LogitsRequest(row) for row in range(CANVAS)]
    segment, tempered = (
        Segment(pages, rows, logits_requests, Sampling(0.5, shaped=True), VOCABULARY, denoising=True),
        None,
    )
    for _ in range(2):
        output = model(decoder_input_ids=torch.tensor([canvas]), cache=cache, self_conditioning_logits=tempered)
        tempered, (samples, _, segment.carry, _) = output.logits.detach() / 0.5, backend.run([segment])[0]
        got = [[logprob for _, logprob in sorted(sample.top)] for sample in samples]
        np.testing.assert_allclose(got, tempered[0].log_softmax(-1), atol=5e-4)


@pytest.mark.parametrize(("weights", "most"), [("float32", 1e-6), ("int8", 0.02), ("int4", 0.5)])
def test_gemmas_native_logits_match_over_two_steps(weights, most, gemma_files, open_runtime):
    (model, folder), prompt, canvas = gemma_files, tiny.tokens(50), tiny.tokens(CANVAS, seed=1)
    backend, pages = open_runtime(folder, weights=weights).backend, [2, 0, 1]
    backend.run([Segment(pages, causal_rows(prompt, 0), [])])
    with torch.no_grad():
        cache = model.model.encoder(torch.tensor([prompt])).cache
    reads = [LogitsRequest(row) for row in range(CANVAS)]
    segment = Segment(pages, block_rows(canvas, 50), reads, Sampling(0.5, shaped=True), VOCABULARY, denoising=True)
    tempered = None
    for _ in range(2):
        output = model(decoder_input_ids=torch.tensor([canvas]), cache=cache, self_conditioning_logits=tempered)
        tempered, [ours] = output.logits.detach() / 0.5, backend.run([segment])
        segment.carry, wanted = ours.carry, tempered[0].log_softmax(-1).numpy()
        got = np.array([[logprob for _, logprob in sorted(sample.top)] for sample in ours.samples])
        assert (np.exp(wanted) * (wanted - got)).sum(axis=1).mean() < most
        assert weights != "float32" or np.allclose(got, wanted, atol=5e-4)


def test_the_native_backend_refuses_an_image(native_gemma):
    with pytest.raises(RequestError, match=r"cannot see images.*--backend torch"):
        native_gemma[1].chat(asking_about(picture(8, 8)))


def test_gemma_obeys_a_grammar_and_repeats_itself_at_temperature_zero(gemma):
    settings = {
        "structured_outputs": {"regex": r"[a-f]{20}-\d{3}"},
        "temperature": 0,
        "diffusion": {"steps_per_block": 3},
    }
    first, second = (gemma[1].chat("Hi", **settings).text for _ in range(2))
    assert re.fullmatch(r"[a-f]{20}-\d{3}", first)
    assert first == second


def test_gemma_says_which_sampling_settings_it_leaves_unapplied(gemma):
    settings = {"max_tokens": 1, "diffusion": {"steps_per_block": 1}}
    assert gemma[1].chat("Hi", top_k=-1, **settings).warning is None
    assert re.findall(r"(\w+) is not applied", gemma[1].chat("Hi", top_p=0.5, temperature=0, **settings).warning) == [
        "top_p"
    ]


def test_effort_tightens_gemmas_entropy_bound_unless_that_is_given(gemma):
    architecture, efforts = gemma[1]._runtime.checkpoint.architecture, ("instant", "low", None, "high")
    bounds = [Renoising.of(architecture, None, effort).entropy_bound for effort in efforts]
    assert bounds == sorted(set(bounds), reverse=True)
    assert Renoising.of(architecture, {"entropy_bound": 0.3}, "high").entropy_bound == 0.3


@pytest.mark.parametrize("setting", [{"threshold": 0.9}, {"cache": "dual"}, {"canvas_length": 8}])
def test_gemma_refuses_the_settings_of_masked_models(setting, gemma):
    with pytest.raises(RequestError, match=f"diffusion.{next(iter(setting))} "):
        gemma[1].chat("Hi", diffusion=setting)


def test_gemma_takes_any_shape_of_image_until_the_context_is_full(gemma):
    assert gemma[1].chat(asking_about(picture(1, 1), picture(20, 3)), max_tokens=1, ignore_eos=True).token_ids
    with pytest.raises(RequestError, match="context length is 512"):
        gemma[1].chat(asking_about(*[picture(8, 8)] * 9))


def png_claiming(width, height):
    picture(2, 2).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        (lambda: "cat.png", "not a base64 data URL"),
        (lambda: "data:image/png;base64,é!", "not valid base64"),
        (lambda: url_of(b""), "is broken"),
        (lambda: url_of(picture(50, 50))[:3000], "is broken"),
        (lambda: url_of(picture(5, 5), "TIFF"), "not a PNG, JPEG"),
        (lambda: url_of(bytes(MAX_BYTES + 3)), "larger than 20 MB"),
        (lambda: url_of(png_claiming(8000, 8000)), "more than 50,000,000 pixels"),
        (lambda: url_of(png_claiming(60000, 60000)), "more than 50,000,000 pixels"),
    ],
)
def test_a_bad_image_is_refused_by_its_number(url, complaint):
    with pytest.raises(RequestError, match=f"Image 2 .*{complaint}"):
        list(decode_images([url_of(picture(2, 2)), url()]))


def test_an_image_is_the_same_however_it_was_saved():
    plain, turned = picture(7, 5), PIL.Image.Exif()
    turned[0x0112] = 6
    header, content = url_of(plain).split(",")
    urls = [
        f"{header.upper()},{content[:40]}\r\n{content[40:].rstrip('=')}\n",
        f"{header},{content.replace('+', '-').replace('/', '_')}",
        f"{header},{content.replace('+', '%2B')}",
        url_of(plain.convert("RGBA")),
        url_of(plain, "WEBP", lossless=True),
        url_of(plain.rotate(90, expand=True), exif=turned),
    ]
    assert [image.tobytes() for image in decode_images(urls)] == [plain.tobytes()] * len(urls)
    clear, deep = decode_images([url_of(PIL.Image.new("RGBA", (1, 1))), url_of(PIL.Image.new("I;16", (1, 1), 32768))])
    assert (clear.getpixel((0, 0)), deep.getpixel((0, 0))) == ((255, 255, 255), (128, 128, 128))
