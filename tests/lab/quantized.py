"""Models with quantized frozen layers under trainable adapters, as in QLoRA, and an optimizer with quantized state."""

import os
from dataclasses import dataclass

import torch
from torch import nn

WIDTH = 64


@dataclass(frozen=True)
class Grid:
    levels: int


class Coarse(torch.Tensor):
    """A wrapper subclass that holds int8 codes and a scale. It supports almost no operator, not even `equal`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale, grid):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale, grid):
        self.codes, self.scale, self.grid = codes, scale, grid

    def __repr__(self):
        return f"Coarse({self.codes}, {self.scale})"

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.grid

    @classmethod
    def __tensor_unflatten__(cls, inner, grid, _size, _stride):
        return cls(inner["codes"], inner["scale"], grid)

    @classmethod
    def of(cls, values):
        grid = Grid(127)
        scale = values.abs().max() / grid.levels + 1e-12
        return cls((values / scale).round().to(torch.int8), scale, grid)

    def expanded(self):
        return self.codes * self.scale

    @classmethod
    def __torch_dispatch__(cls, function, _types, args=(), kwargs=None):
        aten = torch.ops.aten
        self = args[0]
        if function is aten.copy_.default:
            self.codes.copy_(args[1].codes)
            self.scale.copy_(args[1].scale)
            return self
        if function is aten.detach.default:
            return cls(self.codes.detach(), self.scale.detach(), self.grid)
        if function is aten._to_copy.default:
            device = kwargs.get("device", self.device)
            return cls(self.codes.to(device, copy=True), self.scale.to(device, copy=True), self.grid)
        raise NotImplementedError(function)


class Expanding(nn.Module):
    def __init__(self, weight, expand):
        super().__init__()
        self.weight, self.expand = nn.Parameter(weight, requires_grad=False), expand

    def forward(self, x):
        return x @ self.expand(self.weight).T


def frozen_layer(kind, weight):
    if kind == "wrapper":
        return Expanding(Coarse.of(weight), Coarse.expanded)
    if kind == "float8":
        return Expanding(weight.to(torch.float8_e4m3fn), torch.Tensor.float)
    if kind.startswith("bitsandbytes"):  # These layers quantize their weights when they are first moved.
        from bitsandbytes.nn import Linear4bit, Linear8bitLt

        if kind == "bitsandbytes_nf4":
            layer = Linear4bit(WIDTH, WIDTH, bias=False, quant_type="nf4", compute_dtype=torch.float32)
        else:
            layer = Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False)
        layer.load_state_dict({"weight": weight})
        return layer

    from torchao import quantization

    layer = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
    if kind == "torchao_nf4":
        layer.weight = nn.Parameter(quantization.to_nf4(weight, 64, 16), requires_grad=False)
    else:
        layer.weight.copy_(weight)
        quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


class Adapted(nn.Module):
    """Has two frozen layers of one shape for each kind. The variable BASE_SEED gives them other initial weights."""

    def __init__(self, kind, **_):
        super().__init__()
        rng = torch.Generator().manual_seed(int(os.environ.get("BASE_SEED", 0)))
        kinds = 2 * kind.split("+")
        self.stem, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 3)
        self.base = nn.ModuleList(frozen_layer(each, torch.randn(WIDTH, WIDTH, generator=rng) / 9) for each in kinds)
        self.adapter = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = self.stem(x)
        for layer in self.base:
            x = x + (layer(x) + self.adapter(x)).tanh()
        return self.head(x)


class CoarseMomentum(torch.optim.Optimizer):
    """Keeps its momentum in wrapper tensors, and needs its learning rate to be a tensor."""

    def __init__(self, params, lr, **_):
        super().__init__(params, {"lr": lr})
        for group in self.param_groups:
            group["lr"] = torch.tensor(lr)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                momentum = parameter.grad + (0.9 * state["momentum"].expanded() if state else 0)
                state["momentum"] = Coarse.of(momentum)
                parameter -= group["lr"].item() * momentum
