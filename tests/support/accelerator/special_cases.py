"""Where torch treats CUDA by name, and gives another device no hook to get the same."""

import numbers

import torch


def register():
    _predict_channels_last_convolutions()
    _assign_numbers_from_the_host()


def _predict_channels_last_convolutions():
    """They follow a channels-last input or weight, as cuDNN's do. torch.compile would trace views that cannot be."""
    predict = torch._C._conv_determine_backend_memory_format

    def memory_format(input, weight, backend):
        return predict(input, weight, torch._C._ConvBackend.Mkldnn if input.device.type == "sim" else backend)

    torch._C._conv_determine_backend_memory_format = memory_format


def _assign_numbers_from_the_host():
    """For CUDA, `x[0] = 1` makes its number a CPU tensor, and the copy of that makes the host wait."""
    assign = torch.Tensor.__setitem__

    def __setitem__(self, index, value):
        if isinstance(value, numbers.Number) and self.device.type == "sim":
            value = torch.scalar_tensor(value, dtype=self.dtype, device="cpu")
        assign(self, index, value)

    torch.Tensor.__setitem__ = __setitem__
