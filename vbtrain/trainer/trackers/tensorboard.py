"""Send a run's metrics to TensorBoard."""

from collections.abc import Sequence

from vbtrain.trainer.trackers.base import Row, TrackedRun, numbers


class TensorBoard:
    """This tracker writes event files to tensorboard/ in the run folder."""

    buffers = False

    def start(self, run: TrackedRun) -> str:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.step + 1)
        return "tensorboard"

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            for name, value in numbers(row).items():
                self._writer.add_scalar(name, value, row["step"])
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()
