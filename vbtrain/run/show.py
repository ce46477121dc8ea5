"""Describe a step's samples as the model gets them, for `vbtrain show` and for the start of a run on chats."""

import logging
import reprlib
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vbtrain.checkpoint.manifest import Damaged, Manifest, latest_checkpoint, list_steps, read_manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.stored import StoredRun
from vbtrain.config.load import make_config
from vbtrain.config.schema import Config
from vbtrain.data.batches import Batches
from vbtrain.run.job import Job, new_job, resumed_job, with_trace
from vbtrain.run.step_positions import progress_of, step_spans
from vbtrain.run.stream_samples import StreamedSample, given_samples, streamed_samples
from vbtrain.run.task import describe_training_set, load_collate, training_split
from vbtrain.run.tokenizer import build_tokenizer
from vbtrain.run.trust import require_trust
from vbtrain.schedule.sampling import SampleOrder
from vbtrain.tasks.lm.marked import Decode, marked_text, printable, stretches
from vbtrain.tasks.losses import IGNORED
from vbtrain.tasks.text import Windows
from vbtrain.trainer.settings import with_values

log = logging.getLogger(__name__)

Description = dict[str, Any]

_MAX_VALUES = 16  # a larger tensor is summarised
_FIRST_SAMPLE_STRETCH = 300  # characters of each stretch of the sample that a run prints
_FIRST_SAMPLE_STRETCHES = 8


def describe_step(path: Path, overrides: Sequence[str], step: int, trust_code: bool) -> list[Description]:
    """Return the samples of a step of a config, a run folder or a checkpoint."""
    checkpoint = run_folder = None
    if path.is_dir():
        job = resumed_job(path, overrides, trust_code=trust_code, trains=False)
        checkpoint = (
            read_manifest(job.checkpoint)
            if job.checkpoint
            else latest_checkpoint(job.output / "checkpoints", verify=False)
        )
        run_folder = job.output
        job = _job_at_step(with_trace(job, checkpoint), checkpoint, overrides, step, trust_code)
    else:
        job = new_job(path, overrides)
    config = job.config
    dataset = training_split(config, job.locations)
    data_info, _ = describe_training_set(config, job.locations, dataset)
    if run_folder:
        _warn_if_data_has_changed(run_folder, step, dataset)
    collate = load_collate(config, job.locations)
    progress = progress_of(job, dataset, data_info, checkpoint)
    spans = step_spans(progress, run_folder, step)
    if data_info.size is None:
        skips = progress.curriculum.skips
        if config.batch.given:
            samples = given_samples(job, dataset, collate, step, skips)
        else:
            samples = streamed_samples(job, dataset, collate, map(len, spans), skips)
        return [_describe_streamed(config, dataset, sample) for sample in samples]
    (span,) = deque(spans, maxlen=1)
    batches = Batches(dataset, config.seed, config.data.shuffle, collate, data_info.order)
    return [_describe_sample(config, batches, position) for position in span]


def _warn_if_data_has_changed(run_folder: Path, step: int, dataset: Any) -> None:
    """Compare the data with what the first checkpoint that includes this step has recorded of it."""
    later = [folder for saved, folder in list_steps(run_folder / "checkpoints").items() if saved >= step]
    digest = getattr(dataset, "digest", None)
    with suppress(Damaged):
        recorded = Reader(read_manifest(later[0])).state["identity"].get("the data's content") if later else None
        if isinstance(digest, str) and recorded not in (None, digest):
            log.warning(f"The data is not what {later[0].name} was trained on, so the samples may differ.")


def _job_at_step(job: Job, checkpoint: Manifest | None, overrides: Sequence[str], step: int, trust_code: bool) -> Job:
    """Return the job with the seed and the data of `step`, if a later resume has changed them."""
    before: dict[str, Any] = {}
    changes = Reader(checkpoint).state["steering"]["log"] if checkpoint else []
    for change in reversed(changes):
        if change["step"] >= step:
            before |= {key: value for key, value in change["before"].items() if key.split(".")[0] in ("seed", "data")}
    if not before or checkpoint is None:
        return job
    stored = StoredRun.of(checkpoint)
    written = stored.as_written(with_values(checkpoint.run["config"], before))
    settings_at_step = stored.relocated({"seed": written["seed"], "data": written["data"]})
    config, locations = make_config(job.config.to_plain() | settings_at_step, overrides, job.locations, Path.cwd())
    if not trust_code:
        require_trust(config, written, locations)
    return replace(job, config=config, locations=locations)


def _describe_sample(config: Config, batches: Batches, position: int) -> Description:
    """Return the sample at a position of the stream, with the augmentation that it gets there."""
    positions = range(position, position + 1)
    dataset = batches.dataset
    index = int(batches.order(positions)[0])
    batch = batches[positions]
    if hasattr(dataset, "source_name"):
        source = dataset.source_name(index)
    else:
        source = dataset.samples[index][0] if config.data.name == "image-folder" else _data_name(config)
    return {"position": position, "index": index, "source": source} | _describe_batch(config, dataset, batch)


def log_first_sample(config: Config, dataset: Any) -> None:
    """Show the user a sample of chats, shortened, so that a wrong template or mask is seen at once."""
    index = int(SampleOrder(dataset, config.seed, config.data.shuffle)(range(1))[0])
    sample = dataset[index]
    decode = _decoder(config, dataset)
    assert decode
    parts = stretches(decode, *(sample[key].tolist() for key in ("input_ids", "targets", "position_ids")))
    half = _FIRST_SAMPLE_STRETCH // 2
    shortened = [
        (text if len(text) <= _FIRST_SAMPLE_STRETCH else f"{text[:half]} [...] {text[-half:]}", learnt)
        for text, learnt in parts[:_FIRST_SAMPLE_STRETCHES]
    ]
    rest = " [...]" if len(parts) > len(shortened) else ""
    log.info(f"The first sample, with «» around what is learnt:\n{printable(marked_text(shortened))}{rest}")


def _data_name(config: Config) -> str:
    return config.data.name.rpartition("/")[2]


def _describe_streamed(config: Config, stream: Any, sample: StreamedSample) -> Description:
    source = _data_name(config) + ("" if sample.rank is None else f", worker {sample.rank}")
    place = {"position": sample.position, "index": sample.index, "source": source}
    return place | _describe_batch(config, stream, sample.batch)


def _describe_batch(config: Config, dataset: Any, batch: Any) -> Description:
    """Describe a batch of one sample: as tokens if it has them, or else by its values."""
    tokens = _tokens(dataset, batch)
    if tokens is None:
        return {"values": _summary(batch)}
    decode = _decoder(config, dataset) or (lambda ids: "".join(f"{token} " for token in ids))
    parts = stretches(decode, tokens["input_ids"], tokens["targets"], tokens["position_ids"])
    return tokens | {"text": marked_text(parts), "learnt": [text for text, learnt in parts if learnt]}


def _tokens(dataset: Any, batch: Any) -> dict[str, list[int]] | None:
    """Return the inputs, the targets that follow them and their positions, or None if the batch is not text."""
    if isinstance(dataset, Windows) and isinstance(batch, list):
        batch = {"input_ids": batch[0], "targets": batch[1]}
    if not isinstance(batch, Mapping) or getattr(batch.get("input_ids"), "ndim", 0) != 2:
        return None
    shape = batch["input_ids"].shape
    rows = {key: value[0].tolist() for key, value in batch.items() if getattr(value, "shape", None) == shape}
    if "targets" not in rows and "labels" not in rows:
        return None
    targets = rows["targets"] if "targets" in rows else [*rows["labels"][1:], IGNORED]
    positions = rows.get("position_ids") or list(range(shape[1]))
    return {"input_ids": rows["input_ids"], "targets": targets, "position_ids": positions}


def _decoder(config: Config, dataset: Any) -> Decode | None:
    """Return the function that turns token ids into text, or None if there is none."""
    if isinstance(dataset, Windows):
        return (lambda ids: bytes(ids).decode(errors="replace")) if dataset.classes == 256 else None
    tokenizer = build_tokenizer(config)
    return partial(tokenizer.decode, clean_up_tokenization_spaces=False) if tokenizer else None


def _summary(value: Any) -> Any:
    """Return a part of a batch of one sample as JSON, with large tensors summarised."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        tensor = value.detach().to_dense()
        tensor = tensor[0] if tensor.shape[:1] == (1,) else tensor
        if tensor.numel() <= _MAX_VALUES and not tensor.is_complex():
            return tensor.tolist()
        real = tensor.abs() if tensor.is_complex() else tensor.double()
        statistics = {"min": real.min().item(), "mean": real.mean().item(), "max": real.max().item()}
        return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), **statistics}
    if isinstance(value, Mapping):
        return {str(key): _summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_summary(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else reprlib.repr(value)
