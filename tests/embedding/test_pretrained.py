"""Finding, checking and downloading pretrained weights. The hub is a loopback server."""

import hashlib
import http.server
import json
import re
import shutil
import socket
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from fewshot_jax import FewshotError, Gallery, load_model
from fewshot_jax.embedding import pretrained
from tests.embedding.test_photos import photo, photo_folder, write_tiny

NAME, OLD, NEW = "someone/dinov2-tiny", "f" * 40, "0" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `commits/COMMIT/FILE` for any model."""

    def do_HEAD(self):
        *_, revision, name = ["", *self.path.split("/")]
        commit = self.server.main if revision == "main" else revision
        file = Path("commits", commit, name)
        if "dinov2" in self.path:
            self.server.asked.append(self.path)
        if self.server.refusal or not file.is_file():
            return self.send_error(self.server.refusal or 404)
        content = file.read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    write_tiny(f"commits/{OLD}", seed=1)
    write_tiny(f"commits/{NEW}", seed=2)
    look_up = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        assert host == "127.0.0.1"
        return look_up(host, *rest, **options)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, server.refusal, server.asked = OLD, None, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "home"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setenv("FEWSHOT_MODELS", "mine")
        yield server
        server.shutdown()


def sha256(commit):
    return hashlib.sha256(Path("commits", commit, "model.safetensors").read_bytes()).hexdigest()


def configure(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_same_parameters(first, second):
    jax.tree.map(np.testing.assert_array_equal, *(pretrained.load(x)[1] for x in (first, second)))


def test_the_default_is_downloaded_once_whatever_happens_upstream(hub, monkeypatch):
    monkeypatch.setattr(pretrained, "DEFAULT_SHA256", sha256(OLD))
    shutil.copytree(f"commits/{OLD}", f"commits/{pretrained.DEFAULT_REVISION}")
    hub.main = NEW
    assert load_model(pretrained.DEFAULT).backbone.sha256 == sha256(OLD)
    hub.asked.clear()
    load_model(pretrained.DEFAULT)
    assert not hub.asked


def test_a_gallery_finds_its_weights_after_the_hubs_have_changed(hub):
    Gallery(NAME).add_folder(photo_folder("in", range(2), range(2))).save("g")
    hub.main = NEW
    shutil.rmtree("cache")
    assert load_model(NAME).backbone.sha256 == sha256(NEW)
    assert Gallery.load("g").predict([photo(1, 5)])[0].label == "thing 1"
    hub.asked.clear()
    assert load_model(NAME).backbone.sha256 == sha256(NEW)
    assert pretrained.load(NAME, sha256(OLD))[2].revision == OLD  # All that format 2 stored.
    assert not hub.asked


def test_a_cache_that_was_filled_by_commit_is_found(hub):
    shutil.copytree(f"commits/{NEW}", f"cache/models--someone--dinov2-tiny/snapshots/{NEW}")
    assert load_model(NAME).backbone.sha256 == sha256(NEW) and not hub.asked


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (404, "404: there is no such file"),
        (403, "403: access is refused"),
        ("offline", "HF_HUB_OFFLINE"),
        ("disk", "Not a directory"),
    ],
)
def test_a_failed_download_names_its_cause_and_what_to_put_where(hub, monkeypatch, fault, cause):
    if fault == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif fault == "disk":
        Path("cache").touch()
    else:
        hub.refusal = fault
    with pytest.raises(FewshotError, match=rf"(?s){cause}.*mine/{NAME}.*main/model\.safetensors"):
        load_model(NAME)
    shutil.copytree(f"commits/{NEW}", f"mine/{NAME}")
    assert load_model(NAME).backbone.sha256 == sha256(NEW)


@pytest.mark.parametrize("path", ["runs/dinov2-a", "commits/dinov2-a", "./dinov2-a", "../dinov2-a"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    with pytest.raises(FewshotError, match=re.escape(Path(path).name)):
        load_model(path)
    assert not hub.asked


def test_a_gallery_finds_moved_weights_through_its_model():
    write_tiny("tiny")
    Gallery("tiny").add_folder(photo_folder("in", range(2), range(2))).save("g")
    Path("tiny").rename("moved")
    with pytest.raises(FewshotError, match="are not there now"):
        Gallery.load("g")
    assert Gallery.load("g", "moved").predict([photo(1, 5)])[0].label == "thing 1"


def test_only_the_settings_that_change_the_features_must_stay_the_same():
    write_tiny("tiny")
    Gallery("tiny").add("a", [photo(0)]).save("g")
    configure("tiny", transformers_version="99", mlp_ratio=2.0, qkv_bias=True)
    Gallery.load("g")
    configure("tiny", num_attention_heads=4)
    for model in (None, "tiny"):
        with pytest.raises(FewshotError, match=r"config\.json is damaged, or is another version"):
            Gallery.load("g", model)


@pytest.mark.parametrize("change", [{"hidden_act": "relu"}, {"model_type": "vit"}])
def test_another_network_is_refused_before_its_weights_are_fetched(hub, change):
    configure(f"commits/{OLD}", **change)
    with pytest.raises(FewshotError, match=next(iter(change))):
        load_model(NAME)
    assert not any("safetensors" in path for path in hub.asked)


def test_attention_without_biases_is_attention_with_biases_of_zero():
    weights, _ = write_tiny("zero"), write_tiny("none")
    biases = [name for name in weights if re.search(r"(query|key|value)\.bias", name)]
    save_file(weights | {name: 0 * weights[name] for name in biases}, "zero/model.safetensors")
    save_file({k: v for k, v in weights.items() if k not in biases}, "none/model.safetensors")
    configure("none", qkv_bias=False)
    assert_same_parameters("none", "zero")


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_weights_in_16_bits_are_widened(dtype):
    weights, _ = write_tiny("narrow"), write_tiny("wide")
    narrow = {name: array.astype(dtype) for name, array in weights.items()}
    save_file(narrow, "narrow/model.safetensors")
    save_file({k: v.astype(np.float32) for k, v in narrow.items()}, "wide/model.safetensors")
    assert_same_parameters("narrow", "wide")


def test_sharded_weights_are_refused_with_the_way_out():
    write_tiny("tiny")
    Path("tiny/model.safetensors").rename("tiny/model-00001-of-00001.safetensors")
    Path("tiny/model.safetensors.index.json").write_text("{}")
    with pytest.raises(FewshotError, match=r"shards.*max_shard_size"):
        load_model("tiny")
