import importlib.metadata
import shutil

from safetensors.numpy import load_file, save_file

from unmask.loading import hub


def test_it_changes_with_any_weight_the_quantisation_and_the_version(open_runtime, model_copy, monkeypatch):
    seen = [open_runtime(model_copy, weights="int8").fingerprint]
    assert open_runtime(model_copy, weights="int8").fingerprint == seen[0]
    seen.append(open_runtime(model_copy, weights="int4").fingerprint)

    tensors = load_file(model_copy / "model.safetensors")
    tensors["model.embed_tokens.weight"][-1, -1] += 1
    save_file(tensors, model_copy / "changed")
    (model_copy / "changed").replace(model_copy / "model.safetensors")
    seen.append(open_runtime(model_copy, weights="int8").fingerprint)

    runtime = open_runtime(model_copy, weights="int8")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "99.0")
    assert len({*seen, runtime.fingerprint}) == 4


def test_a_hub_models_follows_its_revision_wherever_it_is_cached(open_runtime, model_folder, tmp_path, monkeypatch):
    def fingerprint(cache, revision):
        snapshot = tmp_path / cache / "models--someone--tiny" / "snapshots" / (revision * 10)
        shutil.copytree(model_folder, snapshot, copy_function=shutil.copyfile)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / cache))
        with hub.without_downloads():
            return open_runtime(f"someone/tiny@{revision * 10}").fingerprint

    assert fingerprint("here", "1111") == fingerprint("there", "1111") != fingerprint("here", "2222")
