"""Exports a checkpoint as a folder that transformers or peft loads."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from vbtrain.checkpoint.manifest import read_manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.checkpoint.tensorfile import LazyTensors, TensorFile, write_tensors
from vbtrain.config.schema import Config
from vbtrain.errors import InputError
from vbtrain.names import listed
from vbtrain.params.base_weights import BaseWeights
from vbtrain.run.evaluate import restored
from vbtrain.run.export_settings import remove_secrets, set_end_tokens, write_generation_config, write_tokenizer
from vbtrain.run.job import Job
from vbtrain.run.model import add_adapter, build_base, modules_that_learn
from vbtrain.tasks.lm.tokenizer import require_extra
from vbtrain.tasks.lm.trials import find_student
from vbtrain.tasks.lora_export import adapter_tensors, merge_lora, require_called_layers, require_loadable
from vbtrain.trainer.callbacks.ema import EMA
from vbtrain.trainer.summary import model_tensors

log = logging.getLogger(__name__)

_METADATA = {"format": "pt"}


def export(job: Job, folder: Path, merge: bool, ema: bool) -> None:
    """Write a checkpoint's model to a new or empty folder, which appears whole or not at all."""
    config = job.config
    config.model.shards = 1
    _check_request(config, folder, merge, ema)
    if config.model.name == "causal-lm" and isinstance(settings := config.model.args.get("config"), dict):
        settings.pop("attn_implementation", None)  # it is not saved, and this machine may lack its kernels
    destination = folder.resolve()
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".export-") as parent:
            scratch = Path(parent, "model")
            scratch.mkdir()
            tensors = _mapped_weights(job, ema, Path(parent, "weights.safetensors"))
            if config.model.lora and not merge:
                _write_adapter(job, tensors, scratch)
            else:
                _write_full_model(job, tensors, scratch)
            if not write_tokenizer(config, scratch):
                log.warning(f"The config names no tokenizer, so {folder} has none. Save yours there if it needs one.")
            remove_secrets(config, scratch)
            os.replace(scratch, destination)  # it fails if a file has appeared there meanwhile
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror or error}. Choose another folder.") from None


def _check_request(config: Config, folder: Path, merge: bool, ema: bool) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty, and export overwrites nothing. Name another folder.")
    if config.model.name != "causal-lm" and ":" not in config.model.name:
        raise InputError(f"'{config.model.name}' is no model of transformers. Use the run's model.safetensors.")
    require_extra("transformers", "An export")
    if merge and not config.model.lora:
        raise InputError("This run has no LoRA adapter to merge. Leave --merge out.")
    if ema and "ema" not in [each.name for each in config.callbacks]:
        raise InputError("This run has no `ema` among its callbacks. Leave --ema out.")
    base_is_custom = config.model.weights or (
        config.model.name == "causal-lm" and not config.model.args.get("pretrained")
    )
    if config.model.lora and base_is_custom and not merge:
        raise InputError("peft could not find this adapter's base, as it is not a pretrained model. Add --merge.")


def _mapped_weights(job: Job, ema: bool, path: Path) -> dict[str, Tensor]:
    """Return the weights to export, mapped from a file that is written tensor by tensor to save memory."""
    with _weights(job, ema) as (tensors, shapes):
        write_tensors(path, tensors, _METADATA, shapes)
    return TensorFile(path).tensors()


@contextmanager
def _weights(job: Job, ema: bool) -> Iterator[tuple[Mapping[str, Tensor], Mapping[str, Tensor]]]:
    """Yield the tensors to export, and tensors with the same shapes and types that are cheap to look at.

    An EMA, or an optimizer such as a schedule-free one, has other weights for evaluation, so the run is restored.
    """
    optimizer = job.config.optimizer
    names = [optimizer.name, *(group.name or "" for group in optimizer.groups)]
    if not (ema or any(":" in name for name in names)):
        reader = _reader(job)
        shapes = {name.removeprefix("model/"): reader.meta(name) for name in reader if name.startswith("model/")}
        yield LazyTensors(shapes, lambda name: reader[f"model/{name}"]), shapes
        return
    with restored(job) as (trainer, callbacks), ExitStack() as stack:
        stack.enter_context(trainer.engine.consensus())
        if ema and isinstance(callbacks[0], EMA):
            stack.enter_context(callbacks[0].applied(trainer))
        tensors = model_tensors(trainer.engine.model)
        yield tensors, tensors


def _reader(job: Job) -> Reader:
    assert job.checkpoint
    return Reader(read_manifest(job.checkpoint))


def _initial_model(job: Job, seed: int) -> tuple[Any, Any]:
    """Return the model as it was before training, and peft's config if it has an adapter."""
    config = job.config.model_copy(deep=True)
    config.seed = seed
    if not (config.model.lora or _reader(job).state["base"]):
        # All weights will be replaced. So they stay in their mapped file, as for a model that is to be sharded.
        config.model.shards = "all"
        config.model.weights = None
    model = build_base(config, job.locations)
    return model, add_adapter(model, config, job.locations) if config.model.lora else None


def _assign(model: nn.Module, tensors: Mapping[str, Tensor], left_out: Mapping[str, int]) -> None:
    """Put the checkpoint's tensors in the model. Parameters are not copied, and tied ones stay tied."""
    current = model.state_dict(keep_vars=True)
    given = {id(current[name]) for name in (*tensors, *left_out) if name in current}
    missing = [name for name, each in current.items() if isinstance(each, nn.Parameter) and id(each) not in given]
    unknown = [name for name in tensors if name not in current]
    parameters = {name: each for name, each in tensors.items() if isinstance(current.get(name), nn.Parameter)}
    reshaped = [name for name, each in parameters.items() if each.shape != current[name].shape]
    if mismatched := [*missing, *unknown, *reshaped]:
        raise InputError(
            f"The model no longer fits the checkpoint, at {listed(mismatched)}. Build it as it was trained."
        )
    for name, tensor in parameters.items():
        current[name].data = tensor
    model.load_state_dict({name: each for name, each in tensors.items() if name not in parameters}, strict=False)


def _write_full_model(job: Job, tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Write the model as `save_pretrained` does, with any adapter merged into it."""
    model, adapter = _initial_model(job, job.config.seed)
    student = find_student(model)
    if not adapter and student is None and not hasattr(getattr(model, "config", None), "save_pretrained"):
        raise InputError("The model has no config of transformers. Use the run's model.safetensors.")
    base = _reader(job).state["base"]
    BaseWeights(model, leave_out=False).require(base)
    _assign(model, tensors, base)
    model.float()
    if adapter:
        merge_lora(model)
    if student is not None:
        model = student
    set_end_tokens(job.config, model)
    if callable(getattr(model, "save_pretrained", None)):
        _save_pretrained(model, folder)
    else:
        write_tensors(folder / "model.safetensors", model_tensors(model), _METADATA)
        if hasattr(getattr(model, "config", None), "save_pretrained"):
            model.config.save_pretrained(folder)


def _save_pretrained(model: Any, folder: Path) -> None:
    from transformers import GenerationConfig

    # transformers loads settings that it refuses to save, such as a temperature without sampling.
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        model.generation_config = GenerationConfig()
    model.save_pretrained(folder)
    if generation is not None:
        model.generation_config = generation
    write_generation_config(model, folder)
    for path in folder.glob("*.safetensors"):  # transformers makes these readable only by their owner
        shutil.copymode(next(folder.glob("*config.json")), path)


def _write_adapter(job: Job, tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Write the adapter for peft. The base is built from another seed, as it will be for whoever loads the adapter."""
    model, adapter = _initial_model(job, job.config.seed + 1)
    if find_student(model) is not None:
        raise InputError("peft cannot load an adapter that was trained beside a teacher. Add --merge.")
    base = _reader(job).state["base"]
    if random_weights := BaseWeights(model, leave_out=False).differing(base):
        BaseWeights(_initial_model(job, job.config.seed)[0], leave_out=False).require(base)
        raise InputError(
            f"The frozen weight {listed(random_weights)} was drawn at random, so peft would load another. Add --merge, "
            "or train its module through `model.lora.modules_to_save`."
        )
    require_called_layers(model, set(adapter.target_modules) - (modules_that_learn(model, job.config) or set()))
    initial = model_tensors(model)
    changed = [name for name in initial if name in tensors and not initial[name].equal(tensors[name])]
    _assign(model, tensors, base)
    saved = adapter_tensors(model, adapter, changed)
    write_tensors(folder / "adapter_model.safetensors", saved, _METADATA)
    require_loadable(model, saved)
    adapter.save_pretrained(folder)
    if new_ends := set_end_tokens(job.config, model):
        log.warning(
            f"The model has learnt to end with the token ids {new_ends}, but peft takes the end tokens from the base "
            "model. Give `generate` the folder's generation_config.json, or export with --merge."
        )
    write_generation_config(model, folder)
