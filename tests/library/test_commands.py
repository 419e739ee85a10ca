"""`pull`, `list`, `show` and `rm`, against a hub that serves local folders."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import unmask as api
from tests.support import golden, tiny
from tests.support.gguf_files import write_gguf
from tests.support.hub import unmask
from tests.support.operating import eventually
from unmask.frontend.runtime import DEFAULT_MODEL
from unmask.library import catalogue, names, records

ONE_THREAD = ("--threads", 1)


def listed():
    _, *rows = unmask("list").stdout.splitlines()
    return {row.split()[0]: " ".join(row.split()[3:]) for row in rows}


def files_in(*folders):
    """Without locks and the cache's own tag."""
    found = (path for folder in folders for path in folder.rglob("*") if not path.is_dir())
    return {path for path in found if path.suffix not in (".lock", ".TAG") and "in-use" not in path.parts}


def test_a_model_is_pulled_listed_shown_run_and_removed(hub, model_copy, empty_library):
    assert "No model is installed" in unmask("list").stderr
    assert "someone/copy is ready" in hub.pull("copy", "--weights", "int4").stdout
    assert listed() == {"someone/copy": "verified guessing from the text so far"}
    [record] = records.installed()
    stored = [path for path in files_in(hub.cache, empty_library / "packed") if not path.is_symlink()]
    assert record.disk_bytes() == sum(path.stat().st_size for path in stored if "refs" not in path.parts)
    assert "int4, from safetensors" in unmask("show", "COPY:latest").stdout

    hub.requests = 0
    answered = unmask("run", "copy", "Hi", "--max-tokens", 2, *ONE_THREAD)
    assert (answered.returncode, hub.requests) == (0, 0)
    assert "int4" in answered.stderr
    assert "Packing" not in answered.stderr

    unasked = unmask("rm", "copy")
    assert "add --yes" in unasked.stderr
    assert "model.safetensors" in unasked.stdout
    assert listed()
    assert unmask("rm", "copy", "--yes").returncode == 0
    assert files_in(hub.cache, empty_library) == set()
    assert "is not in the library" in unmask("rm", "copy", "--yes").stderr


def test_what_was_downloaded_to_be_run_is_in_the_library_and_a_folder_is_not(hub, model_copy):
    assert unmask("run", model_copy, "Hi", "--max-tokens", 1, *ONE_THREAD).returncode == 0
    assert listed() == {}
    hub.run("copy", "--weights", "int4")
    assert [(record.name, record.options) for record in records.installed()] == [("someone/copy", {})]


def test_other_programs_files_and_other_revisions_stay(hub, model_copy, tmp_path):
    (model_copy / "model.onnx").write_text("theirs")
    shutil.copytree(model_copy, tmp_path / "copy@old")
    hub.pull("copy")
    theirs = [
        *hub.fetch_elsewhere("copy", "model.onnx"),
        *hub.fetch_elsewhere("copy", "tokenizer.json", revision="old"),
    ]
    unmask("rm", "someone/copy", "--yes")
    blobs = {path for path in files_in(hub.cache) if path.parent.name == "blobs"}
    assert blobs == {tmp_path.joinpath(link).resolve(strict=True) for link in theirs}


def test_a_drafter_goes_with_the_last_model_that_needs_it(hub, model_copy, tmp_path, empty_library):
    for name in ("one", "two"):
        tiny.write_model(tmp_path / name, seed=len(name) + ord(name[0]))
        hub.pull(name, "--draft-model", "someone/copy")
    assert listed() == {"someone/one": "verified someone/copy", "someone/two": "verified someone/copy"}
    assert "only as a part of someone/one" in unmask("rm", "someone/copy", "--yes").stderr
    assert "someone/copy, which someone/two needs" in unmask("rm", "one", "--yes").stdout
    hub.requests = 0
    said = hub.run("two").stderr
    assert ("with the draft model someone/copy" in said, "Packing" in said, hub.requests) == (True, False, 0)
    unmask("rm", "two", "--yes")
    assert files_in(hub.cache, empty_library) == set()


@pytest.mark.parametrize("denoiser", ["someone/draft", "someone/absent"])
def test_the_catalogue_pairs_a_model_with_its_denoiser(denoiser, hub, tmp_path, empty_library, monkeypatch):
    golden.copy("dflash/target", tmp_path, "target")
    golden.copy("dflash/draft", tmp_path, "draft")
    entry = catalogue.Entry("short:1b", "someone/target", {"int8": 0.2}, "Tests", drafter={"denoiser": denoiser})
    monkeypatch.setattr(catalogue, "CATALOGUE", [*catalogue.CATALOGUE, entry])
    pulled = unmask("pull", "short:1b", *ONE_THREAD)
    is_published = denoiser == "someone/draft"
    assert ("Going on without the drafter" in pulled.stderr) != is_published
    assert (listed()["someone/target"] == f"verified {denoiser}") == is_published
    assert "only as a tiny random checkpoint" in unmask("show", "short:1b").stdout
    unmask("rm", "short:1b", "--yes")
    assert files_in(hub.cache, empty_library) == set()


def test_a_pull_keeps_to_its_revision_until_the_next(hub, model_copy, tmp_path, empty_library):
    tiny.edit_json(shutil.copytree(model_copy, tmp_path / "copy@v1") / "config.json", max_position_embeddings=300)
    hub.pull("copy", "--revision", "v1")
    assert "context 300" in hub.run("copy").stderr
    hub.is_down = True
    assert "Using what has been downloaded before" in hub.pull("copy").stderr
    hub.is_down = False
    hub.pull("copy")
    assert "context 512" in hub.run("copy").stderr
    assert len(files_in(empty_library / "packed")) == 1
    unmask("rm", "copy", "--yes")
    assert files_in(hub.cache, empty_library) == set()


def test_two_quantisations_of_a_repository_are_two_models(hub, model_folder, tmp_path, empty_library):
    (tmp_path / "g").mkdir()
    write_gguf(model_folder, tmp_path / "g" / "g-F16.gguf", kind="F16", parts=2)
    write_gguf(model_folder, tmp_path / "g" / "g-F32.gguf", kind="F32")
    assert "as in someone/g:F16 (it has F16, F32)" in hub.pull("g").stderr
    assert "has no Q9" in hub.pull("g:Q9").stderr
    hub.pull("g:F16")
    unmask("pull", "hf.co/someone/g:F32", *ONE_THREAD)
    assert list(listed()) == ["someone/g:F16", "someone/g:F32"]
    assert "from GGUF F16" in unmask("show", "someone/g:f16").stdout
    unmask("rm", "someone/g:F16", "--yes")
    hub.requests = 0
    said = hub.run("g:F32")
    assert (said.returncode, "Packing" in said.stderr, hub.requests) == (0, False, 0)
    unmask("rm", "g:F32", "--yes")
    assert files_in(hub.cache, empty_library) == set()


def test_a_users_own_files_are_entered_and_never_deleted(model_copy, tmp_path, empty_library, monkeypatch):
    wide = tiny.write_model(tmp_path / "wide", hidden_size=96, intermediate_size=128)
    write_gguf(wide, tmp_path / "copy.gguf", kind="Q4_0")
    own = files_in(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert "Q4_0 is widened to int8" in unmask("show", "copy.gguf").stdout
    unmask("pull", "copy", *ONE_THREAD)
    assert "give this one another --name" in unmask("pull", "copy.gguf").stderr
    assert "cannot be a model's name" in unmask("pull", "copy.gguf", "--name", "../x").stderr
    unmask("pull", "copy.gguf", "--name", "mine", *ONE_THREAD)
    monkeypatch.chdir(wide)
    assert "widened to int8" in unmask("show", "mine").stdout
    with api.load("mine", threads=1) as model:
        assert model.name == "mine"
    assert "which is your own" in unmask("rm", "mine", "--yes").stdout
    assert unmask("rm", model_copy, "--yes").returncode == 0
    assert files_in(tmp_path) == own


def test_a_model_in_use_is_not_removed(hub, model_copy):
    with api.load("someone/copy", threads=1) as model:
        before = files_in(hub.cache)
        assert "is in use by process" in unmask("rm", "copy", "--yes").stderr
        assert (files_in(hub.cache), model.chat("Hi", max_tokens=1).usage.completion_tokens) == (before, 1)
    assert unmask("rm", "copy", "--yes").returncode == 0


@pytest.mark.parametrize("then", ["pull", "rm"])
def test_a_killed_pull_installs_nothing_and_is_resumed_or_removed(then, hub, model_copy, empty_library):
    hub.breaks_at, hub.stalls = 100_000, True
    with subprocess.Popen([sys.executable, "-m", "unmask", "pull", "someone/copy"]) as pulling:
        try:
            assert hub.stalled.wait(120)
            eventually(lambda: any(file.stat().st_size for file in hub.cache.glob("*/blobs/*incomplete")))
            assert f"in use by process {pulling.pid}" in unmask("rm", "someone/copy", "--yes").stderr
        finally:
            pulling.kill()
    assert listed() == {}
    hub.breaks_at = 0
    if then == "pull":
        assert (hub.pull("copy").returncode, list(listed())) == (0, ["someone/copy"])
        assert hub.starts[-1] > 0
    assert unmask("rm", "someone/copy", "--yes").returncode == 0
    assert files_in(hub.cache, empty_library) == set()


@pytest.mark.parametrize(("is_downloaded", "complaint"), [(False, "Cannot save"), (True, "no room on the disk")])
def test_a_full_disk_installs_nothing(is_downloaded, complaint, hub, model_copy, empty_library):
    resource = pytest.importorskip("resource")
    if is_downloaded:
        hub.fetch_elsewhere("copy", "model.safetensors")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        said = hub.pull("copy").stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert complaint in said
    assert files_in(empty_library) == set()
    assert hub.pull("copy").returncode == 0


def test_a_model_too_large_is_refused_before_its_weights_come(hub, model_copy, monkeypatch):
    monkeypatch.setenv("UNMASK_MEMORY_GB", "0.1")
    assert "under UNMASK_MEMORY_GB, has 0.1 GB; choose a smaller model" in hub.pull("copy").stderr
    assert (hub.starts, listed()) == ([], {})
    monkeypatch.setenv("UNMASK_MEMORY_GB", "8 GB")
    assert "set it to a positive number" in hub.pull("copy").stderr


def test_a_record_that_is_damaged_newer_or_stale_is_named_and_spoils_no_other(hub, model_copy, empty_library):
    hub.pull("copy")
    stored = json.loads(records.path_of("someone/copy").read_text())
    records.path_of("a/cut").write_text('{"format": "unm')
    records.path_of("a/newer").write_text(json.dumps(stored | {"version": 2}))
    assert list(listed()) == ["someone/copy"]
    shutil.rmtree(hub.cache)
    said = unmask("list").stderr
    assert all(words in said for words in ("pull a/cut again", "upgrade unmask", "files of someone/copy are gone"))
    assert (hub.pull("copy").returncode, list(listed())) == (0, ["someone/copy"])


def test_a_record_of_version_1_still_opens(empty_library, tmp_path, monkeypatch):
    """Users have such files, so the sample must never be written again."""
    records.folder().mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("record-1.json"), records.path_of("someone/model:Q4_K_M"))
    monkeypatch.chdir(tmp_path)
    Path("model-Q4_K_M.gguf").touch()
    assert listed() == {"someone/model:Q4_K_M": "verified someone/small"}
    assert "--context 4096 --draft-model someone/small" in unmask("show", "model:q4_k_m").stdout


@pytest.mark.parametrize(("memory", "fits"), [("2", "no"), ("4", "in int4"), ("8", "yes")])
def test_the_catalogue_says_what_fits(memory, fits, monkeypatch):
    monkeypatch.setenv("UNMASK_MEMORY_GB", memory)
    name = catalogue.entry_for(DEFAULT_MODEL).short_name
    [row] = [row for row in unmask("list", "--catalogue").stdout.splitlines() if row.startswith(f"{name} ")]
    assert " ".join(row.split()[3:]).startswith(f"{fits} yes")


def test_the_catalogues_names_are_distinct_and_can_be_typed():
    every = [name.lower() for entry in catalogue.CATALOGUE for name in {entry.short_name, entry.source}]
    assert len(set(every)) == len(every)
    assert all(map(names.NAME.fullmatch, every))


@pytest.mark.parametrize("arguments", [["list"], ["--version"]])
def test_quick_commands_import_nothing_heavy(arguments, empty_library):
    argv = [sys.executable, "-X", "importtime", "-m", "unmask", *arguments]
    report = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"numpy", "tokenizers", "httpx", "huggingface_hub", "rich.console"})


@pytest.mark.parametrize(("word", "is_model"), [("someone/copy-1", True), ("and/or", False), ("1/2", False)])
def test_a_lone_argument_of_run_is_a_model_if_it_looks_like_one(word, is_model, empty_library):
    said = unmask("run", word, "--url", "ftp://").stderr
    assert ("There is no prompt" in said) == is_model
