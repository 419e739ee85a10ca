"""A small model is tuned on a large one's answers, across two tokenizers."""

import json

import numpy as np
import pytest
import torch

from tests.decoding.test_draft_model import text_of, write_model
from tests.support import layered, tiny
from unmask.backends.interface import Segment, causal_rows
from unmask.backends.native.backend import NativeBackend
from unmask.constraints.grammar import Vocabulary
from unmask.decoding.speculative.choose import find_drafter
from unmask.errors import UnmaskError
from unmask.loading.changes import Changes
from unmask.loading.checkpoint import Checkpoint
from unmask.loading.denoiser import DenoiserWeights, trained_folder
from unmask.loading.tokenizer import Tokenizer
from unmask.loading.tuned import FILE_NAME, TunedDraft, TuningRecipe
from unmask.model import Model
from unmask.training.corpus import WrittenAnswer
from unmask.training.draft_model.examples import Translator
from unmask.training.draft_model.objective import DraftStudent
from unmask.training.student import unchanged


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return Checkpoint(write_model(tmp_path_factory.mktemp("large"), seed=1, merges=45))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Checkpoint(write_model(tmp_path_factory.mktemp("small"), seed=2, merges=20))


def vocabulary_of(checkpoint):
    return Vocabulary(Tokenizer(checkpoint), checkpoint.architecture.vocabulary)


def example_of(text, large, small, rival="~", share=0.25):
    """The large model wrote `text`, and at every token gave `share` to `rival`."""
    tokenizer = Tokenizer(large)
    written = [*tokenizer.encode_text(text), min(tokenizer.end_tokens)]
    likeliest = np.array([[token, *tokenizer.encode_text(rival)] for token in written], np.int32)
    probabilities = np.tile(np.float32([1 - share, share]), (len(written), 1))
    answer = WrittenAnswer(1, np.int32([5, *written]), likeliest, probabilities, draft_prompt=np.int32([7, 8]))
    return Translator(vocabulary_of(large), vocabulary_of(small)).example(answer)


def random_tuning(small, family="LlamaForCausalLM"):
    recipe, random = TuningRecipe(2, "a teacher", family), np.random.default_rng(0)
    shapes = recipe.shapes(small.architecture)
    return Changes(recipe, {name: random.normal(0, 0.1, shape).astype("f") for name, shape in shapes.items()}, [])


@pytest.mark.parametrize("seed", range(5))
def test_targets_are_the_large_models_choices_in_the_small_ones_tokens(seed, large, small):
    text = text_of(seed, 30)
    example = example_of(text, large, small)
    tokenizer = Tokenizer(small)
    tokens = tokenizer.encode_text(text)
    assert example.tokens.tolist() == [7, 8, *tokens]
    assert example.likeliest[:, 0].tolist() == [*tokens, min(tokenizer.end_tokens)]

    # The rival can begin only where one of the large model's tokens does. It is weighed coldly: 1 to 9, not 1 to 3.
    def starts(checkpoint):
        vocabulary = vocabulary_of(checkpoint)
        return np.cumsum([0, *(len(vocabulary.bytes_of(own)) for own in vocabulary.tokenizer.encode_text(text))])

    aligned = np.isin(starts(small), starts(large))
    assert 0 < aligned.sum() < len(aligned)
    np.testing.assert_allclose(example.probabilities[:, :2], np.where(aligned[:, None], [0.9, 0.1], [1, 0]), atol=1e-6)
    assert set(example.likeliest[aligned, 1]) == set(tokenizer.encode_text("~"))


def test_the_served_draft_model_matches_its_training_twin(large, small, tmp_path, monkeypatch):
    monkeypatch.setattr("unmask.training.student.has_bfloat16", lambda _: False)
    examples = [example_of(text_of(seed, 12), large, small) for seed in range(2)]
    student = DraftStudent(random_tuning(small), small, examples, torch.device("cpu"))
    student.save(tmp_path / FILE_NAME, [])
    backend = NativeBackend(TunedDraft(tmp_path / FILE_NAME, large), "float32", 1, 8)

    last = examples[-1]
    layer = small.architecture.layers - 1
    [output] = backend.run([Segment(range(8), causal_rows(last.tokens.tolist(), 0), [], hidden_layers=(layer,))])
    twin = student.states(examples)[-8:].detach().numpy() @ small.read("head.weight").T
    np.testing.assert_allclose(backend.logits(output.states[-8:, 0]), twin, atol=0.02)


def test_a_draft_model_tuned_for_another_family_is_refused_by_name(large, small, tmp_path, open_runtime):
    random_tuning(small, family="SmolLM3ForCausalLM").save(tmp_path / FILE_NAME, small)
    with pytest.raises(UnmaskError, match=f"tuned for a teacher, not for {large.name}"):
        open_runtime(large.folder, draft_model=tmp_path)


def test_a_tuned_draft_model_keeps_the_denoiser_that_was_trained_for_its_parent(large, small, tmp_path, monkeypatch):
    monkeypatch.setenv("UNMASK_HOME", str(tmp_path / "home"))
    random_tuning(small).save(tmp_path / FILE_NAME, small)
    assert find_drafter(large, 1 << 40, None, tmp_path).denoiser is None
    (folder := trained_folder(small.fingerprint)).mkdir(parents=True)
    tiny.write_denoiser(folder, small.folder)
    files = find_drafter(large, 1 << 40, None, tmp_path)
    assert files.denoiser.parent == folder
    assert DenoiserWeights.load(files.denoiser, files.model).recipe.block > 1


def test_train_tunes_a_draft_model_that_is_then_found(large, small, command, open_runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("UNMASK_HOME", str(tmp_path / "home"))
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": text_of(seed, 5)}) + "\n" for seed in range(10)))
    done = command("train", large.folder, "--draft-model", small.folder, "--prompts", prompts, "--steps", 8)
    assert done.returncode == 0, done.stderr
    assert "before tuning" in done.stdout

    runtime = open_runtime(large.folder)
    assert f"{small.name}, tuned for {large.name}" in runtime.describe()[1]
    [path] = (tmp_path / "home" / "drafts").glob(f"*/{FILE_NAME}")
    assert np.abs(Changes.load(path, small, TuningRecipe).tensors["layers.0.q.outward.weight"]).max() > 1e-4
    model = Model(runtime)
    answers = [model.complete(tiny.tokens(9), max_tokens=24, seed=1, decoding=own) for own in ("plain", "verified")]
    assert answers[0].token_ids == answers[1].token_ids


def test_layers_that_training_lacks_are_refused_by_name(tmp_path):
    layered.write_family(tmp_path, "mistral")
    with pytest.raises(UnmaskError, match="has sliding windows, which cannot be trained"):
        unchanged(TuningRecipe(2, "a teacher", "any"), Checkpoint(tmp_path))
