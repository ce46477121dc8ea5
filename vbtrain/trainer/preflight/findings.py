"""What the preflight has learnt about cutting a run's batches, which the run then keeps to."""

from dataclasses import dataclass, field

from vbtrain.errors import InputError
from vbtrain.names import listed

_LOSS_DOES_NOT_ADD_UP = (
    "The loss of a batch is not the sum of the losses of its parts, and {cause}, so the run would learn something else "
    "than one big batch does.\n"
    "- If it takes a mean, such as one over tokens, return the sum in its place, and count what was summed. Multiply a "
    "penalty by that count, and mask any padding.\n"
    "- If it compares samples, as a contrastive loss does, return vbtrain.whole_batch(function, *tensors).\n"
    "- To accept that it sees one micro-batch at a time, set `batch.loss_per_micro: true` (the engine's "
    "`loss_per_micro`)."
)
_ROWS_DEPEND_ON_BATCH = (
    "What the loss hands to whole_batch depends on the other samples in a micro-batch, and {cause}. Move whatever "
    "looks across samples into the function, such as a normalisation or labels that number the rows. To accept it, set "
    "`batch.loss_per_micro: true` (the engine's `loss_per_micro`)."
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
