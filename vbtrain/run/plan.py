"""The whole plan of a run, for `--dry-run`."""

from vbtrain.devices.base import Device
from vbtrain.devices.placement import sharing_note
from vbtrain.optim.sharded import is_elementwise
from vbtrain.run.job import Job
from vbtrain.run.plan_summary import describe_batches, plan_summary
from vbtrain.run.preflight import count_gpus, make_backend, thread_count
from vbtrain.run.worker import prepare
from vbtrain.schedule.trace import Trace


def plan(job: Job, on_host: int, workers: int) -> tuple[dict[str, str], Trace | None, list[str]]:
    """Labelled lines, the batches of the run where they are known, and warnings."""
    config = job.config
    task, schedule_config, optimizer = prepare(job, Device(), download=False)
    trained = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    requirements = config.engine_options().requirements(schedule_config.batches, is_elementwise(type(optimizer)))
    facts, trace = plan_summary(config, schedule_config, task.data_info, workers, optimizer.param_groups[0]["lr"])
    gpus, backend = count_gpus(config), make_backend(config)
    lines = {
        "output": str(job.output),
        "model": f"{config.model.name}, {sum(parameter.numel() for parameter in trained):,} trained parameters",
        "data": f"{config.data.name}, {task.data_info.size:,} samples; {len(task.val or ()):,} to validate",
        "workers": f"{workers} on {'cuda' if gpus else 'cpu'}, {thread_count(config, on_host)} thread(s) each",
        **({"sharing": sharing_note(on_host, gpus)} if 0 < gpus < on_host else {}),
        "arithmetic": config.precision + (", exact" if config.exact else ""),
        "batch": f"{config.batch.source}, in micro-batches of at most {config.batch.micro}",
        **describe_batches(facts),
        "stop": str(config.stop or "at the end of the trace"),
        "optimizer": f"{type(optimizer).__name__}, {len(optimizer.param_groups)} group(s)",
        "rule": f"{config.lr.rule} from batch {schedule_config.reference}; {config.lr.schedule} schedule; "
        f"warm-up {config.lr.warmup}",
        "backend": config.sync.backend,
        **backend.strategy.describe(requirements, workers, trained),
        **backend.membership.describe(),
        "evaluation": f"every {config.eval.every}",
        "checkpoints": f"every {config.checkpoint.every}, keeping {config.checkpoint.keep}",
    }
    return lines, trace, facts["warnings"]
