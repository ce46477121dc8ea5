"""Data, traces and weights that URLs name."""

import glob
import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import yaml
from PIL import Image

import vbtrain
from lab.processes import context, on_ranks, summary
from tests.support.oracle import network, sgd
from vbtrain import Engine, InputError
from vbtrain.buckets import cache
from vbtrain.buckets.url import Url
from vbtrain.launcher.grid import make_grid
from vbtrain.tasks.data import build_data
from vbtrain.tasks.lm.data import language_data


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def downloads(monkeypatch):
    """The names of the objects that this process downloads."""
    names = []
    download = Url.download

    def record(url, *arguments):
        names.append(url.name)
        download(url, *arguments)

    monkeypatch.setattr(Url, "download", record)
    return names


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def forget_open_versions():
    """Do what the end of the process would."""
    while cache._in_use:
        cache._in_use.popitem()[1].close()


def test_a_copy_follows_random_changes_and_only_those_are_downloaded(bucket, downloads, tmp_path):
    generator = random.Random(0)
    stored = {"empty": b""}
    (bucket / "data/empty").put(b"")
    (bucket / "data-old/other").put(b"only begins alike")
    vbtrain.fetch(str(bucket / "data"))
    for turn in range(8):
        changed, *deleted = generator.sample(["a", "b c", "deep/é", "deep/er/[d]", "e%20+"], generator.choice([1, 2]))
        stored = {name: data for name, data in stored.items() if name not in deleted} | {changed: bytes([turn] * 3)}
        (bucket / "data").delete(deleted)
        (bucket / "data" / changed).put(stored[changed])  # the same size, and within the same second
        downloads.clear()
        forget_open_versions()
        copy = vbtrain.fetch(str(bucket / "data"))
        assert contents(copy) == stored and vbtrain.fetch(f"{bucket}/data/") == copy
        assert downloads == [Path(changed).name]
    assert len(list(tmp_path.glob("cache/vbtrain/buckets/*/*/files"))) == 1
    os.remove(f"{copy}/empty")
    assert contents(vbtrain.fetch(str(bucket / "data"))) == stored


def test_the_markers_of_folders_become_no_files(bucket):
    from botocore.session import Session

    client = Session().create_client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    for name, data in (("data/", b""), ("data/full/", b""), ("data/full/file", b"1")):  # as a cloud's console makes
        client.put_object(Bucket=bucket.bucket, Key=f"{bucket.key}/{name}", Body=data)
    assert contents(vbtrain.fetch(f"{bucket}/data")) == {"full/file": b"1"}


def test_a_version_stays_while_a_process_uses_it(bucket):
    copies = []
    for data in (b"old", b"new"):
        (bucket / "file").put(data)
        copies.append(Path(vbtrain.fetch(str(bucket / "file"))))
    assert [copy.read_bytes() for copy in copies] == [b"old", b"new"]


def test_a_glob_matches_what_it_does_on_disk(bucket, tmp_path, downloads):
    for name in ("a.txt", "b.json", "x/c.txt", "x/y/d.txt", "z/e.json"):
        (bucket / name).put(b"1")
        (tmp_path / "disk" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "disk" / name).write_bytes(b"1")
    for pattern in ("*.txt", "*/*.txt", "**/*.txt", "x/**/d.*", "[ab].*"):
        downloads.clear()
        found = sorted(Path(path).name for path in glob.glob(vbtrain.fetch(f"{bucket}/{pattern}"), recursive=True))
        expected = sorted(Path(path).name for path in glob.glob(f"{tmp_path}/disk/{pattern}", recursive=True))
        assert found == expected == sorted(downloads)


def fetch_and_record(group, url, variables, log, die_at=None):
    os.environ.update(variables)
    download = Url.download

    def record(url, path, *arguments):
        if url.name == die_at:
            path.with_name(f".{path.name}.tmp-1234").write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        download(url, path, *arguments)
        with open(log, "a") as file:
            print(url.name, file=file)

    Url.download = record
    cache._FILES_AT_ONCE = 1
    return contents(vbtrain.fetch(url))


@pytest.mark.slow
def test_workers_download_each_file_once_also_after_a_kill(bucket, tmp_path):
    stored = {name: name.encode() * 1000 for name in "abcd"}
    for name, data in stored.items():
        (bucket / name).put(data)
    arguments = (str(bucket), dict(os.environ), tmp_path / "log")
    killed = context.Process(target=fetch_and_record, args=(None, *arguments, "c"))
    killed.start()
    killed.join(120)
    assert killed.exitcode == -signal.SIGKILL
    assert on_ranks(fetch_and_record, 3, *arguments) == [stored] * 3
    assert (tmp_path / "log").read_text().split() == list("abcd")


def test_what_cannot_be_fetched_is_refused_with_its_url(bucket, monkeypatch, downloads):
    (bucket / "folder/trace.csv").put(b"batchsize\n4\nfour\n")
    with pytest.raises(InputError, match=f"there is no object or folder {bucket}/none"):
        vbtrain.fetch(f"{bucket}/none")
    for name, problem in (("folder", " is a folder"), ("folder/trace.csv", ", line 3")):
        with pytest.raises(InputError, match=f"{bucket}/{name}{problem}"):
            Engine(model := network(), sgd(model), f"{bucket}/{name}")
    with pytest.raises(InputError, match="Is this the right file"):
        cache.fetch_file(f"{bucket}/folder/trace.csv", max_bytes=5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 5}))
    with pytest.raises(InputError, match=r"more than is free\. Set XDG_CACHE_HOME"):
        vbtrain.fetch(f"{bucket}/folder")
    monkeypatch.setattr(Url, "list", lambda _: {"../outside": (bucket / "folder/trace.csv").stat()})
    with pytest.raises(InputError, match="no file can be"):
        vbtrain.fetch(f"{bucket}/folder")
    assert downloads == ["trace.csv"]


def test_documents_and_images_are_the_same_data_as_on_disk(bucket, tmp_path):
    disk = tmp_path / "disk"
    for split in ("train", "val"):
        (disk / "images" / split / "cat").mkdir(parents=True)
        Image.new("RGB", (9, 9), (len(split), 0, 0)).save(disk / "images" / split / "cat/1.png")
        (disk / f"{split}.jsonl").write_text(json.dumps({"text": f"the split {split}"}) + "\n")
    for name, data in contents(disk).items():
        (bucket / name).put(data)
    for split in ("train", "val"):
        documents = [
            language_data("documents", split, "bytes", f"{place}/t*.jsonl", f"{place}/val.jsonl")
            for place in (disk, bucket)
        ]
        images = [build_data("image-folder", split, {"root": f"{place}/images", "size": 8}) for place in (disk, bucket)]
        assert documents[0].digest == documents[1].digest and images[0][0][0].equal(images[1][0][0])
    with pytest.raises(InputError, match="mnist is not in"):  # and nothing is downloaded from elsewhere
        build_data("mnist", "train", {"root": f"{bucket}/images"})


def test_a_run_on_urls_keeps_them_and_resumes_on_another_machine(project, bucket):
    def config(place):
        return {
            "exact": True,
            "model": {"name": "gpt", "args": {"layers": 1, "width": 8, "heads": 1}},
            "data": {"name": "text", "args": {"path": f"{place}/text.txt", "context": 8}},
            "batch": {"trace": f"{place}/trace.csv"},
        }

    project.write("a text to learn from. " * 50, "text.txt")
    project.write("batchsize\n3\n5\n4\n", "trace.csv")
    project.write(config("."))
    project.run("first")
    project.run("disk", "model.weights=first/model.safetensors")
    for name in ("text.txt", "trace.csv", "first/model.safetensors"):
        (bucket / name).upload(project / name)
    project.write(config(bucket))
    weights = f"{bucket}/first/model.safetensors"
    machines = [{"env": {"XDG_CACHE_HOME": str(project / name)}} for name in ("one", "other")]
    project.run("urls", f"model.weights={weights}", "workers=2", "--stop-after", 1, **machines[0])
    assert "may differ" not in project.vbtrain("resume", "urls", "workers=1", **machines[1]).stderr
    assert summary(project / "urls")["weights_sha256"] == summary(project / "disk")["weights_sha256"]
    stored = yaml.safe_load((project / "urls/config.yaml").read_text())
    assert (stored["model"]["weights"], stored["batch"]["trace"]) == (weights, f"{bucket}/trace.csv")
    assert stored["data"]["args"]["path"] == f"{bucket}/text.txt"

    described = [project.vbtrain("validate-trace", f"{place}/trace.csv", "--json").stdout for place in (".", bucket)]
    assert described[0] == described[1]

    def grid_folders():
        return {cell.job.output for cell in make_grid(project / "config.yaml", ["seed=0,1"])[0]}

    before = grid_folders()
    assert grid_folders() == before
    (bucket / "text.txt").put(b"another text. " * 50)
    assert not grid_folders() & before
