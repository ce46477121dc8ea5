"""What the preflight has learnt about cutting a run's batches, which the run then keeps to."""

from dataclasses import dataclass, field

from vbtrain.errors import InputError
from vbtrain.names import listed

_LOSS_DOES_NOT_ADD_UP = (
    "The loss of a batch is not the sum of the losses of its parts, and {cause}, so the run would learn something else "
    "than one big batch does.\n"
    "- If it takes a mean, such as one over tokens, return the sum in its place, and count what was summed. Multiply a "
    "penalty by that count, and mask any padding.\n"
    "- If it needs all samples at once, as a contrastive loss or Dice does, return vbtrain.whole_batch(function, "
    "*tensors). See docs/whole-batch.md.\n"
    "- To accept that it sees one micro-batch at a time, set `batch.loss_per_micro: true` (the engine's "
    "`loss_per_micro`)."
)
_ROWS_DEPEND_ON_BATCH = (
    "The loss's whole_batch gives another result when a batch is split into micro-batches, and {cause}. The usual "
    "causes:\n"
    "- The function uses a value from outside that differs among micro-batches. Hand it on as a tensor.\n"
    "- Two views, or positives and negatives, were concatenated before the call. Hand them on separately.\n"
    "- A row is a mean over the micro-batch. Hand on its sum and its count.\n"
    "- A tensor depends on the other samples, as a normalisation or labels that number the rows do. Compute it in the "
    "function.\n"
    "To accept the difference, set `batch.loss_per_micro: true` (the engine's `loss_per_micro`)."
)
_NO_RULE_FITS = (
    "The buffer {names} changes in training, and {cause}. No rule merges the micro-batches' changes into what one big "
    "batch would do to it. Update it in a callback, or keep each batch in one pass. To accept the difference, name the "
    "nearest rule in `model.buffers` (the engine's `buffers`): mean, sum, min, max or first."
)


@dataclass
class Findings:
    """The result of the preflight. All fields are JSON values."""

    loss_adds_up: bool = True
    rows_are_independent: bool = True  # those that the loss hands to `whole_batch`
    buffer_rules: dict[str, str] = field(default_factory=dict)  # of the buffers for which the user has named none
    unmergeable: list[str] = field(default_factory=list)  # the buffers that no rule fits
    warnings: list[str] = field(default_factory=list)

    def refuse_cut(self, cause: str) -> None:
        """Raise InputError if the batch must not be cut. `cause` is a clause that says why it would be."""
        if not self.rows_are_independent:
            raise InputError(_ROWS_DEPEND_ON_BATCH.format(cause=cause))
        if not self.loss_adds_up:
            raise InputError(_LOSS_DOES_NOT_ADD_UP.format(cause=cause))
        if self.unmergeable:
            raise InputError(_NO_RULE_FITS.format(names=listed(self.unmergeable), cause=cause))
