"""Subclass peft's layers so that their adapters always take effect, in any run. Importing this imports peft."""

from typing import Any

from peft.tuners.lora import Linear, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

ADAPTER = "default"  # peft's name for a model's only adapter


class ReadableLinear(Linear):
    """This is an adapted layer whose `weight` and `bias` include the adapter.

    peft returns those of the base layer. So its adapter never learns under nn.MultiheadAttention, which reads the
    weight of `out_proj`, and is passed over when nn.TransformerEncoderLayer takes its fast path in evaluation.
    """

    @property
    def weight(self) -> Tensor:
        base = self.get_base_layer().weight
        if not self._adapts(base):
            return base
        delta = self.scaling[ADAPTER] * self.lora_B[ADAPTER].weight @ self.lora_A[ADAPTER].weight
        weight = (base.T if self.fan_in_fan_out else base) + delta
        if self.use_dora[ADAPTER]:
            magnitude = self.lora_magnitude_vector[ADAPTER].weight
            weight = weight * (magnitude / weight.norm(dim=1).detach())[:, None]
        return (weight.T if self.fan_in_fan_out else weight).to(base.dtype)

    @property
    def bias(self) -> Any:
        base = self.get_base_layer()
        if not self._adapts(base.weight) or self.lora_B[ADAPTER].bias is None:
            return base.bias
        added = self.scaling[ADAPTER] * self.lora_B[ADAPTER].bias
        return added if base.bias is None else base.bias + added

    def _adapts(self, base_weight: Tensor) -> bool:
        """Return whether the adapter is active and the base weight is whole.

        Outside its FSDP unit's pass the weight is a shard, from which no adapted weight can be computed.
        """
        return type(base_weight) is nn.Parameter and not (self.disable_adapters or self.merged)


class AdaptedExperts(ParamWrapper):
    """This is an adapter on the stacked weights of routed experts.

    peft registers a parametrization in every pass. That writes to the weight, which a sharded model cannot allow.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters or self.merged:
            return self.base_layer(*args, **kwargs)
        attributes = self.get_base_layer().__dict__  # an entry here hides the parameter of the same name
        attributes[self.parameter_name] = self.get_param() + self.get_delta_weight(ADAPTER)
        try:
            return self.base_layer(*args, **kwargs)
        finally:
            del attributes[self.parameter_name]


class TrainedRows(TrainableTokensLayer):
    """This is a frozen embedding or head of which some rows are trained.

    peft copies their numbers from the host in every pass, which makes it wait for a GPU. Here they are a buffer.
    """

    trained_rows: Tensor

    def get_merged_weights(self, active_adapters: Any) -> Tensor:
        weight = self.base_layer.weight
        rows = self.trainable_tokens_delta[ADAPTER].to(weight)
        return weight.index_copy(0, self.trained_rows.to(weight.device), rows)
