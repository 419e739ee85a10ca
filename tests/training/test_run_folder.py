"""A run deletes only what it wrote, and resumes only on its own text."""

import json

import pytest

import unmask
from unmask.cli import app
from unmask.loading.denoiser import FILE_NAME
from unmask.training.denoiser.objective import Drafting


class Killed(Exception):
    pass


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    """Trains on prompts about `topic`, or on the model's own. If `killed`, it stops just before the end."""

    def run(topic="rivers", name="prompts.txt", killed=False):
        arguments = ["train", model_folder, "--steps", 2, "--threads", 1, "--device", "cpu", "--out", tmp_path / "out"]
        if topic:
            (tmp_path / name).write_text("".join(f"Name {count} {topic}.\n" for count in range(12)))
            arguments += ["--prompts", tmp_path / name]
        if not killed:
            return app(list(map(str, arguments)), standalone_mode=False)
        with monkeypatch.context() as patch:
            patch.setattr(Drafting, "judge", kill)
            with pytest.raises(Killed):
                app(list(map(str, arguments)), standalone_mode=False)
        return None

    return run


def kill(*_):
    raise Killed


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("words", [1, 300])
def test_a_run_says_if_it_cuts_a_text(words, train, capsys):
    train(" ".join(["rivers"] * words))
    assert ("and so cut: 8 of" in capsys.readouterr().err) == (words == 300)


def test_the_users_files_in_the_runs_folder_survive(train, tmp_path):
    own = {f"unfinished/{name}": b"mine" for name in ("notes.txt", "text/notes.txt", "text/a.safetensors", "old/lock")}
    for name, content in own.items():
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_bytes(content)
    train()
    left = files_in(tmp_path / "out")
    assert left.pop(FILE_NAME)
    assert left == own


@pytest.mark.parametrize("name", ["checkpoint.safetensors", FILE_NAME, "lock", "run.json"])
def test_a_users_file_with_a_name_that_the_run_needs_is_not_replaced(name, train, tmp_path):
    path = tmp_path / "out" / "unfinished" / name
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(unmask.UnmaskError, match=name):
        train()
    assert path.read_text() == "{}"


@pytest.mark.parametrize("version", ["2", "3"])
@pytest.mark.parametrize(("topic", "others"), [("rivers", ["towns", None]), (None, ["rivers"])])
def test_a_run_resumes_on_its_own_text_only(topic, others, version, train, tmp_path, capsys):
    train(topic, killed=True)
    if version == "2":
        path = tmp_path / "out" / "unfinished" / "run.json"
        plan = json.loads(path.read_text())
        path.write_text(json.dumps({"version": "2"} | {key: plan[key] for key in ("fingerprint", "recipe", "after")}))
    before = files_in(tmp_path / "out")
    for other in others:
        with pytest.raises(unmask.UnmaskError, match="on other prompts"):
            train(other)
    assert files_in(tmp_path / "out") == before

    train(topic, name="renamed.txt")
    assert "Resuming" in capsys.readouterr().err
    assert list(files_in(tmp_path / "out")) == [FILE_NAME]
