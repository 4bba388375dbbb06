"""NVIDIA's real Python binding, with only the driver's library replaced. Early releases of it give bytes for text."""

import pytest

from framework.cluster import gpus

pynvml = pytest.importorskip("pynvml")


@pytest.fixture
def driver(monkeypatch):
    """The library's functions by name. Each returns its status."""

    def text(value):
        return lambda _handle, buffer, _size: setattr(buffer, "value", value) or pynvml.NVML_SUCCESS

    functions = {
        "nvmlDeviceGetCount_v2": lambda count: setattr(count._obj, "value", 1) or pynvml.NVML_SUCCESS,
        "nvmlDeviceGetHandleByIndex_v2": lambda *_: pynvml.NVML_SUCCESS,
        "nvmlDeviceGetUUID": text(b"GPU-abc"),
        "nvmlDeviceGetName": text(b"Card"),
    }
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", functions.__getitem__)
    return functions


def test_a_card_is_found_by_its_uuid(driver):
    [gpu] = gpus.named(["GPU-a"], gpus.installed(), "--gpus")
    assert (gpu.uuid, gpu.model) == ("GPU-abc", "Card")


@pytest.mark.parametrize("status", ["NVML_ERROR_NOT_SUPPORTED", "NVML_ERROR_NO_PERMISSION", "NVML_SUCCESS"])
def test_a_refusal_or_a_total_of_zero_is_no_memory_figure(driver, status):
    driver["nvmlDeviceGetMemoryInfo"] = lambda *_: getattr(pynvml, status)
    assert gpus.installed()[0].memory_in_use() is None


def test_a_card_that_has_fallen_off_the_bus_is_a_fault(driver):
    driver["nvmlDeviceGetMemoryInfo"] = lambda *_: pynvml.NVML_ERROR_GPU_IS_LOST
    with pytest.raises(gpus.GpuFault, match="GPU is lost"):
        gpus.installed()[0].memory_in_use()
