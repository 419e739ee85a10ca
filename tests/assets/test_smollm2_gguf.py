"""The small model's real vocabulary and norms, in a GGUF file. These run once it has been downloaded."""

import json

import gguf
import numpy as np
import pytest

from tests.support import downloaded, tiny
from tests.support.gguf_files import write_gguf
from tests.support.varied_text import varied_strings
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.download import SMALL_MODEL
from unmask.loading.tokenizer import Tokenizer

pytestmark = downloaded.needs(SMALL_MODEL)


@pytest.fixture(scope="module")
def original():
    return Checkpoint(SMALL_MODEL)


def test_the_originals_tokens_on_varied_strings(original, tmp_path):
    model = json.loads(original.tokenizer_text())["model"]
    theirs = Tokenizer(original)
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    vocabulary = {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in theirs.added else 1 for token in tokens],
        "tokenizer.ggml.merges": model["merges"],
    }
    folder = tiny.write_model(tmp_path / "tiny", vocab_size=len(tokens), tie_word_embeddings=True)
    ours = Tokenizer(Checkpoint(write_gguf(folder, tmp_path / "tiny.gguf", metadata=vocabulary)))
    for text in varied_strings(1000, list(theirs.added)):
        assert ours.encode(text) == theirs.encode(text), text


def test_a_quantised_copy_is_known_by_its_norm(original, tmp_path):
    folder = tiny.write_model(tmp_path / "tiny", hidden_size=960, num_hidden_layers=1, head_dim=4)
    norm = original.read("norm.weight")
    for gains, known in ((norm, True), (np.nextafter(norm, 0), False)):
        tensors = {"output_norm.weight": (gains, gguf.GGMLQuantizationType.F32)}
        copy = Checkpoint(write_gguf(folder, tmp_path / "copy.gguf", "Q4_0", tensors=tensors))
        assert copy.original_fingerprint == (original if known else copy).fingerprint
