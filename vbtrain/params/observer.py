"""Define the hooks through which a part follows one replica's step, from its start to its commit or rollback."""

from contextlib import AbstractContextManager, nullcontext

from vbtrain.comm.stats import StepStats


class Observer:
    """Tracks something that a step's passes change, such as the model's buffers, so that it is merged or undone.

    The hooks are listed in the order of their calls, and do nothing by default.
    """

    def begin_step(self, stats: StepStats) -> None:
        """Start an attempt at a step. Call `stats.retry` if it is already clear that the attempt cannot commit."""

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        """Record what a micro-batch has changed and undo it, so that the next one starts from the same model.

        `key` is the micro-batch's position in the step. `samples` is 0 for a pass whose changes must not count.
        """

    def rollback(self) -> None:
        """Undo what a pass that was abandoned has left in the model."""

    def end_backward(self, stats: StepStats) -> None:
        """After this worker's last micro-batch, launch any remaining work, and queue what `report` will read.

        The host then waits for the device once, for all of that and the losses.
        """

    def report(self, stats: StepStats) -> None:
        """Add to `stats` what the other workers must know."""

    def gather(self, stats: StepStats) -> None:
        """Exchange tensors with the replica's other workers, if their merged `stats` call for it."""

    def review(self, stats: StepStats) -> None:
        """Act on the merged statistics, even if the attempt will be retried. An error here is raised on all workers."""

    def commit(self, stats: StepStats) -> None:
        """Apply the merged changes to the model, just before the optimizers step."""

    def preserving(self, thorough: bool) -> AbstractContextManager[None]:
        """Return a context manager that undoes its block's changes to the model. It is for use between steps.

        Without `thorough`, it may undo only the kinds of change that the model is already known to make.
        """
        return nullcontext()
