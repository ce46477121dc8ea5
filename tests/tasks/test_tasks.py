import functools
import gzip
import http.server
import pickle
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from vbtrain.data.batches import Batches
from vbtrain.errors import InputError
from vbtrain.tasks.data import build_data, count_classes
from vbtrain.tasks.losses import cross_entropy
from vbtrain.tasks.models import build_model

PIXELS = np.random.default_rng(0).integers(256, size=(6, 3, 32, 32), dtype=np.uint8)
LABELS = [3, 1, 4, 1, 5, 9]


def write_idx(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 6, 28, 28) + PIXELS[:, 0, :28, :28].tobytes()
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 0x801, 6) + bytes(LABELS))
        )
    return folder


def test_digits_are_split_80_20_and_normalised():
    train, val = (build_data("digits", split, {}) for split in ("train", "val"))
    images, labels = Batches(train, 0, False)[range(len(train))]
    assert (len(train), len(val), images.shape[1:], len(labels.unique())) == (1437, 360, (1, 8, 8), 10)
    assert abs(images.mean()) < 0.01 and abs(images.std() - 1) < 0.01


def test_gzipped_idx_files_are_used_where_they_lie(tmp_path):
    image, label = build_data("mnist", "train", {"root": str(write_idx(tmp_path))})[2]
    torch.testing.assert_close(image[0], (torch.from_numpy(PIXELS[2, 0, :28, :28]) / 255 - 0.1307) / 0.3081)
    assert label == 4
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(b"\x1f\x8bbroken")
    with pytest.raises(InputError, match="damaged"):
        build_data("mnist", "train", {"root": str(tmp_path)})


def test_workers_download_once_and_get_advice_when_offline(tmp_path, monkeypatch):
    fetched = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            fetched.extend([self.path] * (self.command == "GET"))

    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=write_idx(tmp_path / "site"))
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setattr(
        torchvision.datasets.MNIST, "resources", [(file.name, None) for file in (tmp_path / "site").iterdir()]
    )
    with ThreadPoolExecutor(3) as pool:
        sizes = list(pool.map(lambda _: len(build_data("mnist", "train", {"root": str(tmp_path / "data")})), range(3)))
    server.shutdown()
    server.server_close()
    assert sizes == [6, 6, 6] and len(set(fetched)) == 4 and len(fetched) <= 8  # torchvision asks for each file twice
    with pytest.raises(InputError, match=r"offline.*data\.args\.root"):
        build_data("mnist", "train", {"root": str(tmp_path / "empty")})


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


@pytest.mark.parametrize("protocol", [2, 4])
def test_cifar_is_read_without_unpickling_and_augmented_by_position(tmp_path, protocol):
    content = {b"fine_labels": LABELS, b"coarse_labels": [0] * 6, b"data": PIXELS.reshape(6, -1), b"trap": Trap()}
    (tmp_path / "cifar-100-python").mkdir()
    (tmp_path / "cifar-100-python/train").write_bytes(pickle.dumps(content, protocol))
    plain, augmented = (
        Batches(build_data("cifar100", "train", {"root": str(tmp_path), "augment": flag}), 0, False)
        for flag in (False, True)
    )
    images, labels = plain[range(6)]
    torch.testing.assert_close(images[:, 1], (torch.from_numpy(PIXELS[:, 1]) / 255 - 0.4865) / 0.2564)
    assert labels.tolist() == LABELS
    assert augmented[range(6)][0][2:4].equal(augmented[range(2, 4)][0])
    assert not augmented[range(6)][0].equal(augmented[range(6, 12)][0])


def test_an_image_folder_keeps_class_numbers_across_splits(tmp_path):
    for folder in ("train/cat", "train/dog", "val/dog"):
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(PIXELS[0].transpose(1, 2, 0)).save(tmp_path / folder / "one.png")
    train, val = (
        build_data("image-folder", split, {"root": str(tmp_path), "size": 16, "augment": True})
        for split in ("train", "val")
    )
    assert (count_classes(train), train[0][0].shape, val[0][1]) == (2, (3, 16, 16), 1)


def test_text_as_bytes_and_a_token_file_far_larger_than_memory(tmp_path):
    (tmp_path / "a.txt").write_text("naïve text")
    inputs, targets = build_data("text", "train", {"path": str(tmp_path / "a.txt"), "context": 5})[1]
    assert (bytes(inputs.tolist()), bytes(targets.tolist())) == (b"e tex", b" text")
    with (tmp_path / "ids.bin").open("wb") as file:
        file.truncate(1 << 38)
    arguments = {"path": str(tmp_path / "ids.bin"), "dtype": "uint16"}
    with pytest.raises(InputError, match="vocab"):
        build_data("text", "train", arguments)
    huge = build_data("text", "train", arguments | {"vocab": 50_000})
    assert len(huge) > 10**9 and Batches(huge, 0, True)[range(4)][0].shape == (4, 128)
    (tmp_path / "ids.bin").unlink()


@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet20", "resnet18", "squeezenet1_1", "googlenet"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 32, 32)])
def test_models_fit_the_data(name, shape):
    assert build_model(name, shape, 7, {})(torch.randn(2, *shape)).shape == (2, 7)


def test_resnet20_has_the_published_size():
    assert sum(parameter.numel() for parameter in build_model("resnet20", (3, 32, 32), 10, {}).parameters()) == 269_722


def test_gpt_is_causal_and_the_loss_counts_unmasked_tokens():
    model, tokens = (
        build_model("gpt", (6,), 11, {"layers": 1, "width": 8}),
        torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 9, 9]]),
    )
    logits = model(tokens)
    torch.testing.assert_close(logits[0, :3], logits[1, :3])
    total, count, _ = cross_entropy(model, (tokens, tokens.masked_fill(tokens == 9, -100)))
    assert count == 9
    torch.testing.assert_close(total, -logits.log_softmax(2).gather(2, tokens[..., None])[tokens != 9].sum())


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "uint16"), (20240801, 7, "uint32")])
def test_a_token_file_with_the_header_of_llm_c(tmp_path, magic, version, dtype):
    path, header = tmp_path / "tokens.bin", np.array([magic, version, 500] + [0] * 253, "<i4").tobytes()
    path.write_bytes(header + (np.arange(500) % 100).astype(dtype).tobytes())
    for given in ({}, {"dtype": dtype}):
        windows = build_data("text", "train", {"path": str(path), "context": 4, **given})
        assert windows.classes == 100 and windows[0][0].tolist() == [0, 1, 2, 3]
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="its header promises"):
        build_data("text", "train", {"path": str(path)})
