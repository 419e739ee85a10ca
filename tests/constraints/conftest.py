import pytest

from tests.support import golden, tiny
from unmask.model import Model


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=4096)


@pytest.fixture(params=["plain", "verified", "diffusion"])
def model(request, roomy, open_runtime, tmp_path):
    if request.param != "diffusion":
        return Model(open_runtime(roomy, decoding=request.param, denoiser=tiny.write_denoiser(tmp_path, roomy)))
    folder = golden.copy("sdar", tmp_path)
    tiny.edit_json(folder / "config.json", max_position_embeddings=4096)
    return Model(open_runtime(folder))
