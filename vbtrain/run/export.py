"""From a checkpoint to a folder that transformers or peft loads."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.checkpoint.manifest import read_manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.tensorfile import Lazily, write_tensors
from vbtrain.config.schema import Config
from vbtrain.errors import InputError
from vbtrain.names import listed
from vbtrain.params.base_weights import BaseWeights
from vbtrain.run.evaluate import restored
from vbtrain.run.job import Job
from vbtrain.run.model import build_base, tokenizer_of
from vbtrain.tasks.lm.model import model_config
from vbtrain.tasks.lm.tokenizer import load_tokenizer, require_extra
from vbtrain.tasks.lora import adapter_tensors, add_lora, merge_lora
from vbtrain.trainer.callbacks.ema import EMA
from vbtrain.trainer.summary import model_tensors

log = logging.getLogger(__name__)

_METADATA = {"format": "pt"}


def export(job: Job, folder: Path, merge: bool, ema: bool) -> None:
    """The folder appears whole, or not at all."""
    config = job.config
    config.model.shards = 1
    _check(config, folder, merge, ema)
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.absolute().parent, prefix=".export-") as parent:
            (scratch := Path(parent, "model")).mkdir()
            with _weights(job, ema) as (tensors, shapes):
                if config.model.lora:
                    (_write_merged if merge else _write_adapter)(job, tensors, scratch)
                else:
                    write_tensors(scratch / "model.safetensors", tensors, _METADATA, shapes)
                    _write_config(job, scratch)
            if tokenizer := tokenizer_of(config):
                load_tokenizer(tokenizer).save_pretrained(scratch)
            else:
                log.warning(f"The config names no tokenizer, so {folder} has none. Save yours there if it needs one.")
            os.replace(scratch, folder.absolute())
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}. Choose another folder.") from None


def _check(config: Config, folder: Path, merge: bool, ema: bool) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty, and export overwrites nothing. Name another folder.")
    if config.model.name != "causal-lm" and ":" not in config.model.name:
        raise InputError(f"'{config.model.name}' is no model of transformers. Use the run's model.safetensors.")
    require_extra("transformers", "An export")
    if merge and not config.model.lora:
        raise InputError("This run has no LoRA adapter to merge. Leave --merge out.")
    if ema and "ema" not in [each.name for each in config.callbacks]:
        raise InputError("This run has no `ema` among its callbacks. Leave --ema out.")
    own_base = config.model.weights or (config.model.name == "causal-lm" and not config.model.args.get("pretrained"))
    if config.model.lora and own_base and not merge:
        raise InputError("peft could not find this adapter's base, as it is not a pretrained model. Add --merge.")


@contextmanager
def _weights(job: Job, ema: bool) -> Iterator[tuple[Mapping[str, Tensor], Mapping[str, Tensor]]]:
    """The tensors, and others of their shapes and types. The user's own optimizer may evaluate other weights."""
    optimizer = job.config.optimizer
    if not (ema or any(":" in (name or "") for name in (optimizer.name, *(g.name for g in optimizer.groups)))):
        reader = _reader(job)
        shapes = {name.removeprefix("model/"): reader.meta(name) for name in reader if name.startswith("model/")}
        yield Lazily(shapes, lambda name: reader[f"model/{name}"]), shapes
        return
    with restored(job) as (trainer, callbacks), ExitStack() as stack:
        stack.enter_context(trainer.engine.consensus())
        for callback in (each for each in callbacks[:1] if ema and isinstance(each, EMA)):
            stack.enter_context(callback.applied(trainer))
        tensors = model_tensors(trainer.engine.model)
        yield tensors, tensors


def _reader(job: Job) -> Reader:
    assert job.checkpoint
    return Reader(read_manifest(job.checkpoint))


def _write_config(job: Job, folder: Path) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

    config = job.config
    if config.model.name == "causal-lm":
        arguments: Any = config.model.args
        settings = model_config(arguments.get("pretrained"), arguments.get("config"), tokenizer_of(config))
        settings.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)].__name__]
        with suppress(OSError):  # not every model has one
            if arguments.get("pretrained"):
                GenerationConfig.from_pretrained(arguments["pretrained"]).save_pretrained(folder)
    elif not hasattr(
        settings := getattr(build_base(config, job.locations, weightless=True), "config", None), "save_pretrained"
    ):
        raise InputError("The model has no config of transformers. Use the run's model.safetensors.")
    settings.dtype = torch.float32
    settings.save_pretrained(folder)


def _with_lora(job: Job, seed: int) -> tuple[Any, Any]:
    """The model before training, and peft's config."""
    assert job.config.model.lora
    model = build_base(job.config.model_copy(update={"seed": seed}), job.locations)
    return model, add_lora(model, job.config.model.lora)


def _write_merged(job: Job, tensors: Mapping[str, Tensor], folder: Path) -> None:
    model, _ = _with_lora(job, job.config.seed)
    BaseWeights(model, leave_out=False).require(_reader(job).state["base"])
    model.load_state_dict(dict(tensors), strict=False)
    merge_lora(model.float())
    del model.peft_config
    _write_whole(model, folder)


def _write_adapter(job: Job, tensors: Mapping[str, Tensor], folder: Path) -> None:
    """The base is built from another seed, as it will be for whoever loads the adapter."""
    (model, adapter), base = _with_lora(job, job.config.seed + 1), _reader(job).state["base"]
    if drawn := BaseWeights(model, leave_out=False).differing(base):
        BaseWeights(_with_lora(job, job.config.seed)[0], leave_out=False).require(base)
        raise InputError(
            f"The frozen weight {listed(drawn)} was drawn at random, so peft would load another. Add --merge, or train "
            "its module through `model.lora.modules_to_save`."
        )
    first, tensors = model_tensors(model), dict(tensors)
    changed = [n for n in first if n in tensors and ".lora_" not in n and not first[n].equal(tensors[n])]
    model.load_state_dict(tensors, strict=False)
    write_tensors(folder / "adapter_model.safetensors", adapter_tensors(model, adapter, changed), _METADATA)
    adapter.save_pretrained(folder)


def _write_whole(model: nn.Module, folder: Path) -> None:
    if callable(save := getattr(model, "save_pretrained", None)):
        save(folder)
        for path in folder.glob("*.safetensors"):  # which it leaves readable by their owner alone
            shutil.copymode(folder / "config.json", path)
    else:
        write_tensors(folder / "model.safetensors", model_tensors(model), _METADATA)
