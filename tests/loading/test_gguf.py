"""GGUF files: what llama.cpp's converter wrote from tiny random checkpoints, and what the gguf library writes."""

import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import unmask
from tests.families.test_families import assert_same_logits, logprobs
from tests.support import golden, tiny
from tests.support.gguf_files import write_gguf
from unmask.backends.interface import LogitsRequest, Segment, causal_rows
from unmask.errors import RequestError, UnmaskError
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.gguf.file import GgufFile, readable_kinds
from unmask.loading.tokenizer import Tokenizer

CONVERTED = golden.FOLDER / "gguf"
# Transformers' last three rows of logits for `tiny.tokens(24)`, on the checkpoint that each file was made from.
# qwen35 has a multi-token head, and qwen35moe has also been through llama-quantize.
LOGITS = safetensors.numpy.load_file(CONVERTED / "logits.safetensors")
Kind = gguf.GGMLQuantizationType
ROUNDS = 60


@pytest.fixture
def write(model_folder, tmp_path):
    return lambda name="tiny.gguf", **options: write_gguf(model_folder, tmp_path / name, **options)


def assert_same_tensors(checkpoint, original):
    for name in original.names:
        np.testing.assert_array_equal(checkpoint.read(name), original.read(name), err_msg=name)


def refusal(path):
    with pytest.raises(UnmaskError) as caught:
        Tokenizer(Checkpoint(path))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", LOGITS)
def test_the_converters_file_gives_the_originals_logits(name, open_runtime):
    backend = open_runtime(CONVERTED / f"{name}.gguf", weights="float32", threads=1).backend
    wanted = [LogitsRequest(row) for row in range(21, 24)]
    [output] = backend.run([Segment(range(4), causal_rows(tiny.tokens(24), 0), wanted, top=260)])
    assert_same_logits(logprobs(output), LOGITS[name], 2e-4)


@pytest.mark.parametrize("name", ["llada", "dream"])
def test_the_converters_diffusion_model_is_the_original(name):
    checkpoint = Checkpoint(CONVERTED / f"{name}.gguf")
    original = Checkpoint(golden.FOLDER / name)
    assert checkpoint.architecture == original.architecture
    assert checkpoint.end_tokens == original.end_tokens
    assert checkpoint.fingerprint == original.fingerprint
    assert_same_tensors(checkpoint, original)
    messages = [{"role": "user", "content": "The cafe\u0301 has 1234 chairs."}]
    assert Tokenizer(checkpoint).encode_chat(messages) == Tokenizer(original).encode_chat(messages)


@pytest.mark.parametrize("name", LOGITS)
def test_any_rows_can_be_read_alone(name):
    checkpoint = Checkpoint(CONVERTED / f"{name}.gguf")
    random = np.random.default_rng(0)
    for tensor in checkpoint.names:
        whole = checkpoint.read(tensor)
        start = random.integers(len(whole))
        stop = start + 1 + random.integers(len(whole))
        np.testing.assert_array_equal(checkpoint.read(tensor, start, stop), whole[start:stop])


@pytest.mark.parametrize("kind", sorted(readable_kinds()), ids=lambda kind: kind.name)
def test_every_type_that_the_library_dequantises(kind, tmp_path):
    """Random blocks, since the library cannot make most of these types."""
    shape = gguf.quant_shape_to_byte_shape((5, 512), kind)
    blocks = np.random.default_rng(0).integers(0, 60, shape, np.uint8)  # small enough for finite scales
    writer = gguf.GGUFWriter(tmp_path / "one.gguf", "llama")
    writer.add_tensor("before", np.ones(3, np.float32))
    writer.add_tensor("matrix", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    wanted = gguf.dequantize(blocks, kind)
    matrix = GgufFile(tmp_path / "one.gguf").tensors["matrix"]
    assert matrix.shape == (5, 512)
    np.testing.assert_array_equal(matrix.read(1, 4), wanted[1:4])
    np.testing.assert_array_equal(matrix.table()[[4, 0]], wanted[[4, 0]])


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_the_header_is_what_the_librarys_reader_finds(name):
    ours = GgufFile(CONVERTED / f"{name}.gguf")
    theirs = gguf.GGUFReader(CONVERTED / f"{name}.gguf")
    for key, field in list(theirs.fields.items())[3:]:
        value = ours.metadata[key]
        assert (list(value) if field.types[0] == gguf.GGUFValueType.ARRAY else value) == pytest.approx(field.contents())
    assert {name: t.offset for name, t in ours.tensors.items()} == {t.name: t.data_offset for t in theirs.tensors}


def test_a_file_answers_as_its_folder_does_under_any_name(write, model_folder, denoiser_folder):
    with unmask.load(model_folder) as model:
        wanted = model.chat("Hi", seed=1, max_tokens=12).token_ids
    for name in ("tiny.gguf", "Mein Modell ü.GGUF", "sha256-0123abcd"):
        with unmask.load(write(name), denoiser=denoiser_folder) as model:
            assert model.name == name.partition(".")[0]
            assert model.chat("Hi", seed=1, max_tokens=12).token_ids == wanted


def test_two_files_in_a_folder_are_packed_apart_and_ignore_its_other_files(tmp_path, model_copy, monkeypatch):
    monkeypatch.setenv("UNMASK_HOME", str(tmp_path / "home"))
    paths = [write_gguf(model_copy, model_copy / f"{kind}.gguf", kind) for kind in ("F32", "BF16")]
    (model_copy / "chat_template.jinja").write_text("{{ raise_exception('the neighbour') }}")
    for path in paths:
        with unmask.load(path) as model:
            model.chat("Hi", max_tokens=1)
    assert len(list((tmp_path / "home/packed").glob("*.safetensors"))) == 2


def test_a_split_file(write, model_folder):
    first = write(parts=3)
    last = first.with_name("tiny-00003-of-00003.gguf")
    for part in (first, last):
        checkpoint = Checkpoint(part)
        assert (checkpoint.name, checkpoint.place) == ("tiny", first)
        assert_same_tensors(checkpoint, Checkpoint(model_folder))
    assert "which part" in refusal(shutil.copy(first, first.with_name("renamed.gguf")))
    last.unlink()
    assert f"{last} is missing" in refusal(first)


def test_few_bits_are_not_rounded_twice_unless_asked(tmp_path, open_runtime):
    folder = tiny.write_model(tmp_path / "wide", hidden_size=96, intermediate_size=64)
    runtime = open_runtime(write_gguf(folder, tmp_path / "four.gguf", "Q4_0"))
    assert (runtime.checkpoint.quantisation, runtime.backend.weights) == ("Q4_0", "int8")
    assert "int8's memory" in runtime.checkpoint.repacking_note("int8")
    assert "second time" in runtime.checkpoint.repacking_note("int4")
    assert Checkpoint(write_gguf(folder, tmp_path / "eight.gguf", "Q8_0")).repacking_note("int8") is None


def test_the_makers_sampling_and_the_first_token(write):
    metadata = {"general.sampling.temp": 0.6, "tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.add_bos_token": True}
    checkpoint = Checkpoint(write(metadata=metadata))
    assert checkpoint.optional_json("generation_config.json")["temperature"] == 0.6
    tokenizer = Tokenizer(checkpoint)
    assert tokenizer.encode("") == [0]
    assert tokenizer.encode_chat([{"role": "user", "content": "Hi"}])[:2] == [0, 1]
    spelt = Tokenizer(Checkpoint(write(metadata=metadata | {"tokenizer.chat_template": "{{ bos_token }}<|im_start|>"})))
    assert spelt.encode_chat([]) == [0, 1]


def test_a_sentencepiece_vocabulary_merges_by_score(write):
    pieces = {"▁": -9, "a": -9, "b": -9, "ab": -2, "▁a": -3, "ba": -1, "▁ab": -4}
    tokens = ["<unk>", "<s>", "</s>", *pieces, *(f"<0x{byte:02X}>" for byte in range(249))]
    metadata = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3] + [1] * 7 + [6] * 249,
        "scores": [0.0] * 3 + [*map(float, pieces.values())] + [0.0] * 249,
        "bos_token_id": 1,
    }
    tokenizer = Tokenizer(Checkpoint(write(metadata={f"tokenizer.ggml.{k}": v for k, v in metadata.items()})))
    ids = tokenizer.encode("aba abé")
    assert [tokens[at] for at in ids] == ["<s>", "▁a", "ba", "▁ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "aba abé"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama-bpe", ["I", "'M", " ", "123", "4", " camelCase", " नमस", "्त", "े.\n", "/"]),
        ("qwen2", ["I", "'M", " ", "1", "2", "3", "4", " camelCase", " नमस", "्त", "े.\n", "/"]),
        ("qwen35", ["I", "'M", " ", "1", "2", "3", "4", " camelCase", " नमस्ते", ".\n", "/"]),
        ("tekken", ["I", "'M", " ", "1", "2", "3", "4", " camel", "Case", " नमस्ते", ".\n/"]),
    ],
)
def test_a_pre_tokenizer_splits_as_its_makers_does(name, words, write):

    tokenizer = tokenizers.Tokenizer.from_str(Checkpoint(write(metadata={"tokenizer.ggml.pre": name})).tokenizer_text())
    text = "I'M 1234 camelCase नमस्ते.\n/"
    assert [text[start:stop] for _, (start, stop) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words


def test_a_template_runs_in_the_sandbox(write):
    tokenizer = Tokenizer(Checkpoint(write(metadata={"tokenizer.chat_template": "{{ messages.__class__.__mro__ }}"})))
    with pytest.raises(RequestError, match="unsafe"):
        tokenizer.encode_chat([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba"}, "unsupported architecture, mamba"),
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.type": "adapter"}, "adapter"),
        ({"tokenizer.ggml.pre": "novel"}, "'novel'"),
        ({"tokenizer.ggml.pre": None}, "no pre-tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, "rwkv"),
        ({"tokenizer.ggml.eos_token_id": 999}, "eos_token_id"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type"),
        ({"tokenizer.ggml.merges": ["no such"]}, "vocabulary in"),
        ({"llama.expert_count": 8}, "llama.expert_count"),
        ({"llama.attention.scale": 0.5}, "llama.attention.scale"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.rope.dimension_count": 4}, "llama.rope.dimension_count"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
        ({"llama.block_count": None}, "llama.block_count"),
        ({"llama.block_count": 3}, "lack the tensor blk.2."),
        ({"llama.block_count": 1}, "unexpected tensor, blk.1."),
        ({"llama.feed_forward_length": 96}, "ffn_gate.weight has the shape"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(metadata, cause, write):
    assert cause in refusal(write(metadata=metadata))


def test_an_unknown_quantisation(write):
    path = write(tensors={"output_norm.weight": (np.zeros(72, np.int32), None)})
    assert "output_norm.weight as I32" in refusal(path)
    entry = b"output_norm.weight" + (1).to_bytes(4, "little") + (72).to_bytes(8, "little")
    path.write_bytes(path.read_bytes().replace(entry + bytes([Kind.I32]), entry + bytes([140])))
    assert "output_norm.weight as type 140" in refusal(path)


def test_a_truncated_or_foreign_file(write, model_folder):
    path = write()
    whole = path.read_bytes()
    for content, cause in [
        *((whole[:size], "cut short") for size in (4, 20, 500, 5000, len(whole) // 2, len(whole) - 40)),
        (b"", "not a GGUF"),
        (json.dumps({"error": "not found"}).encode(), "not a GGUF"),
        ((model_folder / "model.safetensors").read_bytes(), "not a GGUF"),
        (b"GGUF\1\0\0\0" + whole[8:], "version 1"),
        (b"GGUF\0\0\0\3" + whole[8:], "big-endian"),
    ]:
        path.write_bytes(content)
        assert cause in refusal(path)


@pytest.mark.parametrize("name", ["llama", "gemma4-experts", "qwen35moe"])
def test_a_damaged_header_loads_or_is_refused(name, tmp_path):
    whole = np.fromfile(CONVERTED / f"{name}.gguf", np.uint8)
    header = min(tensor.offset for tensor in GgufFile(CONVERTED / f"{name}.gguf").tensors.values())
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(ROUNDS):
        damaged = whole.copy()
        damaged[random.integers(random.choice([1500, header]))] = random.choice([0, 1, 7, 128, 255])
        damaged.tofile(path := tmp_path / "damaged.gguf")
        try:
            checkpoint = Checkpoint(path)
            assert Tokenizer(checkpoint).encode("a") and checkpoint.fingerprint and checkpoint.quantisation  # noqa: PT018
        except UnmaskError:
            refused += 1
    assert 0 < refused < ROUNDS
