import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import tiny
import torch

import unmask
from unmask import _core
from unmask.backends.interface import Sampling, Segment, causal_rows
from unmask.backends.native.denoiser import NativeDenoiser, unit_rows
from unmask.checkpoint import Checkpoint
from unmask.checkpoint.denoiser import FILE_NAME, DenoiserWeights
from unmask.decoding.lookup import Lookup
from unmask.training import trainer as trainer_module
from unmask.training.corpus import Corpus
from unmask.training.examples import Examples
from unmask.training.network import Network, untrained
from unmask.training.optimiser import orthogonalised
from unmask.training.prompts import read_prompts
from unmask.training.trainer import Trainer
from unmask.training.writer import Writer

CPU = torch.device("cpu")
PROMPTS = ["What is 2, 3; 4?", "Écris un poème", "Name a colour"]
CLEAN = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)


@pytest.fixture
def written(open_runtime, tmp_path):
    runtime = open_runtime(denoiser="none", context=90)
    prompts = ((tiny.tokens(9) + tiny.tokens(5, seed) * 3, Sampling(0.4, seed=seed)) for seed in range(40))
    corpus = Corpus(tmp_path / "text")
    corpus.append(list(Writer(runtime, (0, 1), on_gpu=False).answers(prompts)), prompts_used=40, seconds=1)
    return runtime, Corpus(tmp_path / "text")


def test_written_text_holds_the_states_that_serving_sees(written):
    runtime, corpus = written
    answer = corpus[len(corpus) - 1]  # its opening came from the prefix cache
    [readout] = runtime.backend.run([Segment([9, 8, 7], causal_rows(answer.tokens[:-1].tolist(), 0), [], taps=(0, 1))])
    assert np.array_equal(answer.states, unit_rows(readout.states).astype(np.float16))
    assert answer.prompt_length == 24


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-4), (True, 0.12)])
def test_the_served_denoiser_matches_its_training_twin(int8, tolerance, written):
    runtime, corpus = written
    index = max(range(len(corpus)), key=corpus.answer_length)
    answer, weights, offsets = corpus[index], tiny.random_denoiser(runtime.checkpoint), [0, 7, 20, 41]
    text, served = (
        answer.tokens.tolist(),
        NativeDenoiser(weights, runtime.checkpoint, _core.Machine("portable", 1), 4, int8),
    )
    batch = Examples(corpus, served.block, CPU).batch_of([(0, [0]), (index, offsets)])
    batch.likeliest = torch.arange(tiny.VOCABULARY).expand(*batch.tokens.shape, -1)
    twin = Network(weights, runtime.checkpoint, CPU).predict(batch)[0].detach()[1:]

    for block, anchor in enumerate(answer.prompt_length + offset for offset in offsets):
        lookup, memory = Lookup(text), None
        lookup.advance(anchor + 1)
        suggested, match = lookup.continuation(served.block - 1)
        gist = served.observe([2, 0, 1], 0, answer.states[:anchor].astype(np.float32), text[1 : anchor + 1])
        for slot, state in enumerate(served.denoise([2, 0, 1], anchor, gist, [text[anchor], *suggested], match)):
            lookup.advance(anchor + slot + 1)
            guesses = lookup.guesses(lookup.matches)
            memory, [chances] = served.refine(state, memory, [text[anchor + slot]], [guesses])
            # A copied token's share of the shortlist is served only if it is among the shortlist's best.
            exact = [t for t in chances if t not in weights.shortlist or t not in [guess.token for guess in guesses]]
            np.testing.assert_allclose([chances[t] for t in exact], twin[block, slot, exact], atol=tolerance)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_training_learns_and_resumes_exactly(bfloat16, written, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "_has_bfloat16", lambda _: bfloat16)
    runtime, corpus = written
    recipe, path = tiny.random_denoiser(runtime.checkpoint).recipe, tmp_path / "checkpoint"
    examples = Examples(corpus, recipe.block, CPU)
    trainer = Trainer(
        untrained(recipe, runtime.checkpoint, [corpus[0], corpus[1]], corpus.shortlist()), runtime.checkpoint, CPU, path
    )
    losses = [trainer.step(examples, 64, rate=3)[0] for _ in range(40)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.3

    trainer.save()
    resumed = Trainer.resume(path, runtime.checkpoint, CPU)
    for _ in range(3):
        assert resumed.step(examples, 64, 1) == pytest.approx(trainer.step(examples, 64, 1), rel=1e-4)


def test_a_loss_that_is_not_finite_stops_the_run(written, tmp_path):
    runtime, corpus = written
    weights = tiny.random_denoiser(runtime.checkpoint)
    weights.tensors["norm.weight"][0] = np.nan
    with pytest.raises(unmask.UnmaskError, match="not finite"):
        Trainer(weights, runtime.checkpoint, CPU, tmp_path / "checkpoint").train(Examples(corpus, 4, CPU), 8, 5, print)
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalising_evens_out_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalised(matrix) - left @ right, 2) < 0.2


def test_the_command_survives_a_kill_is_found_by_serve_and_can_be_continued(command, model_folder, tmp_path):
    env = {"UNMASK_HOME": str(tmp_path)}
    train = ["train", str(model_folder), "--minutes", "0.15", "--backend", "native"]
    with subprocess.Popen([sys.executable, "-m", "unmask", *train], env=os.environ | env) as first:
        while not list(tmp_path.rglob("checkpoint.safetensors")):
            assert first.poll() is None
            time.sleep(0.02)
        first.kill()

    resumed = command(*train, env=env)
    assert "Resuming" in resumed.stderr, resumed.stderr
    assert "Writing" not in resumed.stderr
    assert " left" in resumed.stderr
    assert "Held-out tokens per pass: " in resumed.stdout
    [saved] = [path for path in (tmp_path / "denoisers").rglob("*") if path.is_file()]
    assert (
        f"with the denoiser {saved}" in command("run", "Hi", "--model", model_folder, "--max-tokens", 5, env=env).stderr
    )

    before = saved.read_bytes()
    assert "--overwrite" in command(*train, env=env).stderr
    assert saved.read_bytes() == before

    (tmp_path / "prompts.jsonl").write_text(CLEAN, "utf-8")
    more = ["--prompts", tmp_path / "prompts.jsonl", "--from", saved.parent, "--out", tmp_path / "more"]
    done = command("train", model_folder, "--minutes", 0.03, "--backend", "torch", *more, env=env)
    assert done.returncode == 0, done.stderr
    old, new = (DenoiserWeights.load(path, Checkpoint(model_folder)) for path in (saved, tmp_path / "more" / FILE_NAME))
    assert new.legs[:-1] == old.legs
    assert np.corrcoef(old.tensors["output.weight"].ravel(), new.tensors["output.weight"].ravel())[0, 1] > 0.5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", CLEAN.encode("utf-8-sig")),
        ("a.jsonl", CLEAN.encode("utf-16")),
        ("a.JSONL", ("\n" + CLEAN.replace("\n", " \r\n\r\n")).encode()),
        ("a.jsonl", CLEAN.replace("\n", "\r").replace('"prompt"', '"Prompt"').encode()),
        ("a.jsonl", (CLEAN * 2).encode()),
        ("a.txt", CLEAN.encode()),
        ("a.txt", "\r\n".join(PROMPTS).encode()),
    ],
)
def test_a_prompt_file_as_people_save_it(name, content, tmp_path):
    (tmp_path / "clean.jsonl").write_text(CLEAN, "utf-8")
    (tmp_path / name).write_bytes(content)
    assert read_prompts(tmp_path / name) == read_prompts(tmp_path / "clean.jsonl")
    assert sorted(read_prompts(tmp_path / name)) == sorted(PROMPTS)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "no prompts"),
        (CLEAN.encode() + b"\n{oops", "Line 5 .* not valid JSON"),
        (CLEAN.encode() + b'{"text": "a"}', "Line 4 .* no prompt"),
        (CLEAN.encode() + b"[" * 100_000, "Line 4"),
        (CLEAN.encode("latin-1"), "Line 2 .* not UTF-8"),
        (b'{"prompt": "a"}', "only one"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_prompt_file_names_the_line(content, complaint, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(unmask.UnmaskError, match=complaint):
        read_prompts(tmp_path / "a.jsonl")
