"""What is downloaded and when, through the hub's own client and a hub that serves local folders."""

import shutil

import pytest

from tests.support import golden, tiny
from unmask.loading import gguf_names
from unmask.loading.download import SMALL_MODEL


def test_only_what_is_read_is_downloaded_and_only_once(hub, tmp_path):
    folder = golden.copy("dream", tmp_path, "dream")
    (folder / "tokenizer.json").unlink()
    (folder / "modeling_dream.py").write_text("raise SystemExit(3)")
    assert hub.run("dream").returncode == 0
    unread = {"modeling_dream.py", "expected.json", "logits.safetensors"}
    assert sorted(hub.downloads) == sorted(f"dream/{path.name}" for path in folder.iterdir() if path.name not in unread)
    hub.requests = 0
    assert (hub.run("dream").returncode, hub.requests) == (0, 0)


def test_an_adapter_comes_before_the_weights_that_mark_a_download_complete(hub, tmp_path):
    golden.add_adapter(golden.copy("nemotron-diffusion", tmp_path, "n"))
    assert hub.run("n").returncode == 0
    assert hub.downloads[-2:] == ["n/linear_spec_lora/adapter_model.safetensors", "n/model.safetensors"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"mlp_hidden_size": 1 << 24, "n_layers": 1000}, "choose a smaller model"), ({"alibi": True}, "alibi")],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(changes, complaint, hub, tmp_path):
    tiny.edit_json(golden.copy("llada", tmp_path, "big") / "config.json", **changes)
    assert complaint in hub.run("big").stderr
    assert "big/model.safetensors" not in hub.downloads


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_is_announced_and_carries_on_where_it_broke(has_ranges, hub, model_copy):
    hub.breaks_at = 100_000
    broken = hub.run("copy")
    assert "Downloading someone/copy" in broken.stderr
    assert "check the connection" in broken.stderr
    hub.starts, hub.breaks_at, hub.has_ranges = [], 0, has_ranges
    assert hub.run("copy").returncode == 0
    assert hub.starts == [100_000 * has_ranges]


def test_a_damaged_download_is_not_kept(hub, model_copy, tmp_path):
    hub.breaks_at = 100_000
    hub.run("copy")
    [partial] = tmp_path.glob("cache/*/blobs/*incomplete")
    partial.write_bytes(bytes(100_000))
    hub.breaks_at = 0
    assert "arrived damaged" in hub.run("copy").stderr
    assert hub.run("copy").returncode == 0


def test_too_little_disk_is_refused_before_the_download(hub, model_copy):
    hub.claimed = {"Content-Length": 1 << 55}
    complaint = hub.run("copy").stderr
    assert "GB of disk" in complaint
    assert SMALL_MODEL in complaint
    assert hub.starts == []


def test_a_dflash_denoiser_by_its_hub_name(hub, tmp_path):
    golden.copy("dflash/target", tmp_path, "target")
    other = shutil.copytree(golden.copy("dflash/draft", tmp_path, "draft"), tmp_path / "other")
    tiny.edit_json(other / "config.json", num_target_layers=36)
    assert "made for another model" in hub.run("target", "--denoiser", "someone/other").stderr
    assert "other/model.safetensors" not in hub.downloads
    assert "with the denoiser" in hub.run("target", "--denoiser", "someone/draft").stderr
    hub.requests = 0
    assert (hub.run("target", "--denoiser", "someone/draft").returncode, hub.requests) == (0, 0)


def test_a_cache_that_another_program_filled_in_part_is_completed_once(hub, model_copy):
    (model_copy / "chat_template.jinja").write_text("{{ raise_exception('the newer template') }}")
    hub.fetch_elsewhere("copy", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    hub.is_down = True
    assert hub.run("copy").returncode == 0
    hub.is_down = False
    assert "the newer template" in hub.run("copy").stderr
    hub.requests = 0
    assert ("the newer template" in hub.run("copy").stderr, hub.requests) == (True, 0)


def test_a_revision_is_fetched_beside_the_latest(hub, model_copy, tmp_path):
    tiny.edit_json(shutil.copytree(model_copy, tmp_path / "copy@v1") / "config.json", max_position_embeddings=300)
    assert "someone/copy on" in (old := hub.run("copy", "--revision", "v1").stderr)
    assert "context 300" in old
    assert "context 512" in hub.run("copy").stderr
    assert "has no revision v2" in hub.run("copy", "--revision", "v2").stderr
    assert "check the revision" in hub.run("copy", "--revision", "../x").stderr


PUBLISHED = [
    "README.md",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.IQ4_XS.gguf",
    "mmproj-F16.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "m-Q6_K-00001-of-00002.gguf",
    "../m-Q2_K.gguf",
]


@pytest.mark.parametrize(
    ("asked", "parts"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("m.IQ4_XS.gguf", ["m.IQ4_XS.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
        *((absent, []) for absent in ("Q4_XS", "F16", "Q6_K", "Q2_K", "Q4")),
    ],
)
def test_a_quantisation_names_whole_models_only(asked, parts):
    assert gguf_names.parts_of(asked, PUBLISHED) == parts
