import torch


def plain(value):
    """A dataset or a sample with lists and numbers for its tensors."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list | torch.utils.data.Dataset):
        return [plain(item) for item in value]
    return value


def assert_same(dataset, expected):
    """Also in type, as 1 == 1.0 == True."""
    assert repr(plain(dataset)) == repr(expected)
