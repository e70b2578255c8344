"""Linear modules that compute what the NPU is meant to: codes times scales, on really rounded inputs."""

from typing import ClassVar

from torch import Tensor, nn

from .formats import FP8, INT8, NumberFormat
from .matmul import product
from .rounding import fake_quantize, fake_quantize_per_token
from .weight import QuantizedWeight, widen


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class FloatLinear(nn.Linear):
    """A float32 linear around existing tensors."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        self.weight = frozen(weight)
        if bias is not None:
            self.bias = frozen(bias)

    def forward(self, input: Tensor) -> Tensor:
        y = product(input, self.weight)
        return y if self.bias is None else y + self.bias


class QuantizedLinear(nn.Module):
    """`weight` holds codes, and `weight_scale` [out, groups] multiplies them.

    The input is rounded with `input_scale`, per token if `dynamic`, or else not at all. With `rounds_input` off it is
    only clamped, as in the vendor's Python layers.
    """

    input_format: ClassVar[NumberFormat]
    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    input_scale: Tensor | None

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        input_scale: float | None = None,
        dynamic: bool = False,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.codes.shape
        self.group_size, self.dynamic, self.rounds_input = weight.group_size, dynamic, True
        self.register_buffer("weight", weight.codes)
        self.register_buffer("weight_scale", weight.scale)
        self.register_buffer("bias", bias)
        self.register_buffer("input_scale", None if input_scale is None else weight.scale.new_tensor([input_scale]))

    def dequantize(self) -> Tensor:
        """The float32 weight, [out, in]."""
        return QuantizedWeight(self.weight, self.weight_scale, self.group_size).dequantize()

    def _rounded(self, x: Tensor) -> Tensor:
        if self.input_scale is None:
            return fake_quantize_per_token(x) if self.dynamic and self.rounds_input else x
        if self.rounds_input:
            return fake_quantize(x, self.input_scale, self.input_format)
        return x.clamp(self.input_format.low * self.input_scale, self.input_format.high * self.input_scale)

    def forward(self, input: Tensor) -> Tensor:
        x = self._rounded(input.float())
        if self.weight_scale.shape[1] == 1 and x.numel() < self.in_features**2:  # cheaper to scale the few outputs
            y = product(x, widen(self.weight)) * self.weight_scale[:, 0]
        else:
            y = product(x, self.dequantize())
        return (y if self.bias is None else y + self.bias).to(input.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Int4Linear(QuantizedLinear):
    """Codes from -8 to 7, one per byte."""

    input_format = INT8


class Int8Linear(QuantizedLinear):
    """Codes from -128 to 127."""

    input_format = INT8


class Fp8Linear(QuantizedLinear):
    """float8_e4m3fn codes."""

    input_format = FP8


def linear_class(format: NumberFormat) -> type[QuantizedLinear]:
    if format.is_float:
        return Fp8Linear
    return Int4Linear if format.is_coarse else Int8Linear
