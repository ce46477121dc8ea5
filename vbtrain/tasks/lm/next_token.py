"""The loss of `causal-lm`: the cheapest way to compute what `model(labels=...)` returns, found by trial passes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from vbtrain.errors import InputError
from vbtrain.tasks.balancing import RouterSums, router_sums
from vbtrain.tasks.lm.head import add_column_losses, token_losses
from vbtrain.tasks.lm.trials import half_depends_on_other, narrow_dtype, trial, trial_tokens
from vbtrain.tasks.losses import IGNORED

log = logging.getLogger(__name__)


class TokenLosses(NamedTuple):
    losses: Tensor  # each token's cross-entropy
    correct: Tensor  # in evaluation, 1 for each token that was predicted
    auxiliary: Tensor | RouterSums | None  # what the model adds to the mean cross-entropy, or the sums for it


@dataclass(frozen=True)
class Method:
    """A way to compute a model's loss."""

    # True applies the head to the last hidden states, a chunk at a time. False takes the model's own logits.
    chunked: bool
    # What is added: nothing, the balancing loss of a mixture of experts, or whatever the model's forward pass adds.
    auxiliary: Literal["none", "balancing", "own"]


def add_token_losses(model: Any) -> Method:
    """Make the model return `TokenLosses` when it is called with `targets`, by a method that gives its own loss."""
    if model.device.type == "meta":  # a dry run, which has no values to compare
        method = Method(chunked=True, auxiliary="none")
    else:
        _require_causal(model)
        model.loss_function = partial(_zero_without_labels, model.loss_function)
        method = _choose_method(model)
    if method.chunked:
        add_column_losses(model.get_output_embeddings())
    else:
        log.info("This model's loss needs its own logits, so those of a whole micro-batch are held in memory.")
    model.adds_own_term = method.auxiliary == "own"
    model.forward = update_wrapper(partial(_forward, model, model.forward, method), model.forward)
    return method


def _forward(
    model: Any, own_forward: Callable[..., Any], method: Method, *args: Any, targets: Any = None, **inputs: Any
) -> Any:
    if targets is None:
        return own_forward(*args, **inputs)
    return _compute(model, own_forward, method, targets, **inputs)


def _compute(
    model: Any,
    own_forward: Callable[..., Any],
    method: Method,
    targets: Tensor,
    not_padding: Tensor | None = None,
    **inputs: Any,
) -> TokenLosses:
    """Compute the losses. `not_padding` marks the tokens that count for a balancing loss, by default all."""
    inputs["use_cache"] = False
    if method.auxiliary == "own":
        inputs["labels"] = targets[:, :0]
        if not_padding is not None and "position_ids" not in inputs:  # a mask would join packed documents
            inputs["attention_mask"] = not_padding
    if method.chunked:
        output = _body(model)(**inputs)
        head = model.get_output_embeddings()
        hidden = output.last_hidden_state
    else:
        output = own_forward(**inputs)
        head = nn.Identity()
        hidden = output.logits
    auxiliary: Tensor | RouterSums | None = None
    if method.auxiliary == "balancing":
        auxiliary = _router_sums(model, output.router_logits, not_padding)
    elif method.auxiliary == "own":
        auxiliary = output.loss
    vocabulary = model.config.get_text_config().vocab_size
    return TokenLosses(*token_losses(head, hidden, targets, vocabulary, model.training), auxiliary)


def _body(model: Any) -> Any:
    """Return the model without its head. Llama 4 names a `base_model_prefix` that it does not have."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def _zero_without_labels(
    loss_function: Callable[..., Tensor], logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Return zero for empty labels. The loss that the model then returns is only what it adds to the cross-entropy."""
    if labels.numel() == 0:
        return logits.new_zeros((), dtype=torch.float32)
    return loss_function(logits, labels, *args, **kwargs)


def _router_sums(model: Any, router_logits: Any, not_padding: Tensor | None) -> RouterSums:
    return router_sums(router_logits, model.num_experts_per_tok, model.router_aux_loss_coef, not_padding)


def _require_causal(model: Any) -> None:
    if half_depends_on_other(model, 0):
        hint = " Set `is_decoder: true` in `config`." if getattr(model.config, "is_decoder", None) is False else ""
        raise InputError(
            f"{type(model).__name__} lets a token see later ones, so it would read the tokens that it should "
            f"predict.{hint or ' Use a causal model, or name a `loss` of your own.'}"
        )


def _choose_method(model: Any) -> Method:
    """Return the cheapest method whose loss is the model's own, in training mode."""
    tokens = trial_tokens(model)
    targets = nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED)
    expected = _own_loss(model, tokens, targets)
    auxiliary = _find_auxiliary(model, tokens)
    methods = [Method(False, auxiliary)]
    if auxiliary != "own" and _has_plain_head(model, tokens):
        methods.insert(0, Method(True, auxiliary))
    for method in methods:
        with trial(model, training=True):
            result = _compute(model, model.forward, method, targets, input_ids=tokens)
        added = result.auxiliary.loss() if isinstance(result.auxiliary, RouterSums) else result.auxiliary
        loss = result.losses[:, :-1].mean() + (0 if added is None else added)
        if torch.isclose(loss, expected, rtol=1e-2 if narrow_dtype(model) else 1e-5, atol=1e-5):
            return method
    raise InputError(
        f"the loss of {type(model).__name__} is not the cross-entropy of the next token: it is {expected:.4f} on a "
        f"trial row, against {loss:.4f}. Name a `loss` of your own that calls the model with `labels`."
    )


def _own_loss(model: Any, tokens: Tensor, targets: Tensor) -> Tensor:
    """Return the model's loss for predicting each next token. Decoders such as Bart's take labels already shifted."""
    with trial(model, training=True):
        output = model(input_ids=tokens, labels=tokens, use_cache=False)
        unshifted = nn.functional.cross_entropy(output.logits[0].float(), tokens[0])
    if not torch.isclose(output.loss.float(), unshifted, rtol=1e-6, atol=0):
        return output.loss.float()
    with trial(model, training=True):
        return model(input_ids=tokens, labels=targets, use_cache=False).loss.float()


def _find_auxiliary(model: Any, tokens: Tensor) -> Literal["none", "balancing", "own"]:
    """Find what the model adds to its cross-entropy. With that set to zero, even the smallest term shows."""
    try:
        with trial(model, training=True):
            output = model(input_ids=tokens, labels=tokens[:, :0], use_cache=False)
    except InputError:  # it computes its loss without `loss_function`, so only the final comparison can tell
        return "none"
    if output.loss == 0:
        return "none"
    try:
        with trial(model):
            balancing = _router_sums(model, output.router_logits, None).loss()
    except InputError:
        return "own"
    return "balancing" if torch.isclose(output.loss.float(), balancing.float(), rtol=1e-5, atol=0) else "own"


def _has_plain_head(model: Any, tokens: Tensor) -> bool:
    """Return whether the logits are the head's output for the last hidden states, with no scale or cap.

    The head's output is replaced with large values, since a soft cap leaves small ones nearly as they are.
    """
    head = model.get_output_embeddings()
    calls = []

    def replace(_: nn.Module, arguments: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        large = torch.linspace(-1e4, 1e4, logits.numel()).view(logits.shape).to(logits)
        calls.append((arguments[0], large))
        return large.clone()

    if head is None or _body(model) is model:
        return False
    with trial(model), head.register_forward_hook(replace):
        logits = model(input_ids=tokens, use_cache=False).logits
    try:
        with trial(model):
            hidden = _body(model)(input_ids=tokens, use_cache=False).last_hidden_state
    except InputError:  # the body cannot run on its own
        return False
    if len(calls) != 1:
        return False
    head_input, large = calls[0]
    return head_input.equal(hidden.to(head_input)) and logits.equal(large.to(logits))
