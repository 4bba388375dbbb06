"""A model's layers as layer-wise decay counts them: the embeddings, each repeated block, and the head."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from framework.optim.forward_order import in_forward_order
from framework.torch_compat import class_name, unwrapped

Depths = dict[nn.Parameter, int]  # how many layers each lies below the head
_Part = nn.Module | nn.Parameter

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Words in the names of parts that do not feed each other.
_SIDE_BY_SIDE = ("expert", "branch", "tower")
_BEFORE_A_STAGE = ("downsample_layers", "patch_embed")
_KINDS_OF_INPUT = ("vision", "visual", "image", "text", "language", "audio")


@dataclass
class _Block:
    module: nn.Module


@dataclass
class _Towers:
    """Parts that each have their own input, as CLIP has for pictures and for text."""

    towers: list[list["_Piece"]]


_Piece = _Block | _Towers | _Part  # the last is what lies before, between and after the blocks


def layer_depths(model: nn.Module) -> Depths:
    """In the order of the model's parameters."""
    model = unwrapped(model)
    pieces, top = _pieces(model, _repeated_members), 0
    if not _has_blocks(pieces):
        pieces = _pieces(model, _listed_members)
    if not _has_blocks(pieces):
        pieces, top = list(_plain_layers(model)), -1  # the last of these is the head
    depths = Depths()
    _count_down(pieces, top, depths)
    return {parameter: depths[parameter] for parameter in model.parameters()}


def has_towers(model: nn.Module) -> bool:
    return any(isinstance(piece, _Towers) for piece in _pieces(unwrapped(model), _repeated_members))


def _count_down(pieces: list[_Piece], depth: int, depths: Depths) -> int:
    """From the last piece, which lies at `depth`, to the first. Returns the depth of the first block."""
    places = [at for at, piece in enumerate(pieces) if isinstance(piece, _Block | _Towers)] or [0]
    for at, piece in reversed(list(enumerate(pieces))):
        if isinstance(piece, _Towers):
            depth = max(_count_down(tower, depth, depths) for tower in piece.towers)
            continue
        if isinstance(piece, _Block):
            depth += 1
            part: _Part = piece.module
            own = depth
        else:
            # Between blocks, a normalisation ends the one before it, and a downsampling begins the next.
            is_below = at < places[0] or (at < places[-1] and not _weights_in(piece))
            part, own = piece, depth + is_below
        for parameter in _parameters_of(part):
            depths[parameter] = max(own, depths.get(parameter, 0))  # a tied weight counts where it is first used
    return depth


def _pieces(module: nn.Module, blocks_in: Callable[[nn.Module], list[nn.Module]]) -> list[_Piece]:
    """The module cut into its innermost blocks and the rest, in the order in which they run."""
    members, pieces = blocks_in(module), dict[str, list[_Piece]]()
    for name, part in in_forward_order(module).items():
        if isinstance(part, nn.Parameter) or _is_head(name):
            pieces[name] = [part]
        elif part in members:
            pieces[name] = _pieces(part, blocks_in) if _is_stage(part) else [_Block(part)]
        else:
            inner = _pieces(part, blocks_in)
            pieces[name] = inner if _has_blocks(inner) else [part]
    _interleave_downsampling(module, pieces, blocks_in)
    if towers := _towers(module, pieces):
        pieces[towers[0]] = [_Towers([pieces[towers[0]], *map(pieces.pop, towers[1:])])]
    return [piece for inner in pieces.values() for piece in inner]


def _interleave_downsampling(
    module: nn.Module, pieces: dict[str, list[_Piece]], blocks_in: Callable[[nn.Module], list[nn.Module]]
) -> None:
    """A list of stages beside a list of the layers before each, as the original ConvNeXt has."""
    lists = {name: child for name, child in module.named_children() if isinstance(child, nn.ModuleList)}
    before = [name for name in lists if any(word in name for word in _BEFORE_A_STAGE)]
    others = [name for name in lists if name not in before and _has_blocks(pieces[name])]
    if len(before) == len(others) == 1 and len(layers := lists[before[0]]) == len(stages := lists[others[0]]):
        del pieces[before[0]]
        pieces[others[0]] = [
            piece
            for layer, stage in zip(layers, stages, strict=True)
            for piece in (layer, *(_pieces(stage, blocks_in) if _is_stage(stage) else [_Block(stage)]))
        ]


def _repeated_members(module: nn.Module) -> list[nn.Module]:
    """Of a list, or of attributes like `layer1` and `layer2`: from the first child whose class repeats to the last."""
    children = [
        child
        for name, child in module.named_children()
        if (isinstance(module, _CONTAINERS) or _is_numbered(name)) and _may_be_in_a_row(name) and _weights_in(child) > 1
    ]
    kinds = [class_name(unwrapped(child)) for child in children]
    counts = Counter(kinds)
    repeated = [at for at, kind in enumerate(kinds) if counts[kind] > 1]
    return children[repeated[0] : repeated[-1] + 1] if repeated else []


def _listed_members(module: nn.Module) -> list[nn.Module]:
    """For a model whose list of blocks has only one."""
    return [child for child in module.children() if _weights_in(child) > 1] if isinstance(module, nn.ModuleList) else []


def _is_stage(member: nn.Module) -> bool:
    """Whether it is a row of blocks itself. Two feed-forward parts beside an attention are no such row."""
    member = unwrapped(member)
    if row := _repeated_members(member):
        return isinstance(member, _CONTAINERS) or len(row) == sum(_weights_in(c) > 1 for c in member.children())
    return any(
        isinstance(child, _CONTAINERS) and _may_be_in_a_row(name) and _repeated_members(child)
        for name, child in member.named_children()
    )


def _towers(module: nn.Module, pieces: dict[str, list[_Piece]]) -> list[str]:
    """The names of its children, if there are several, that each lead from an input of their own through blocks."""
    names = [name for name in pieces if _has_own_input(pieces[name]) and "decoder" not in name]
    if len(names) < 2 or isinstance(module, nn.Sequential | nn.ModuleList):
        return []
    if any(word in name for name in names for word in (*_SIDE_BY_SIDE, *_KINDS_OF_INPUT)):
        return names
    are_twins = len({class_name(module.get_submodule(name)) for name in names}) == 1
    return names if are_twins and not any(map(_is_numbered, names)) else []


def _plain_layers(module: nn.Module) -> Iterator[_Piece]:
    """In a model without blocks, each linear layer or convolution counts as one."""
    for name, part in in_forward_order(module).items():
        if isinstance(part, nn.Parameter | nn.Embedding | nn.EmbeddingBag) or not _weights_in(part):
            yield part
        elif _is_one_layer(part) or _is_head(name):
            yield _Block(part)
        else:
            yield from _plain_layers(part)


def _has_blocks(pieces: list[_Piece]) -> bool:
    return any(isinstance(piece, _Block | _Towers) for piece in pieces)


def _has_own_input(pieces: list[_Piece]) -> bool:
    """Whether it has blocks, and weights before them."""
    for piece in pieces:
        if isinstance(piece, _Block | _Towers):
            break
        if _weights_in(piece):
            return _has_blocks(pieces)
    return False


def _is_numbered(name: str) -> bool:
    return any(map(str.isdigit, name))


def _is_head(name: str) -> bool:
    return name.rstrip("0123456789_").endswith(("head", "heads"))


def _may_be_in_a_row(name: str) -> bool:
    return not (_is_head(name) or any(word in name for word in _SIDE_BY_SIDE))


def _is_one_layer(module: nn.Module) -> bool:
    """Also one with an adapter or a parametrization, whose `weight` is a property that must not be run here."""
    return hasattr(type(module), "weight") or next(module.children(), None) is None


def _weights_in(part: _Part) -> int:
    """The number of its layers that have a matrix or a kernel."""
    if isinstance(part, nn.Parameter) or _is_one_layer(part):
        return int(any(parameter.ndim > 1 for parameter in _parameters_of(part)))
    return sum(map(_weights_in, part.parameters(recurse=False))) + sum(map(_weights_in, part.children()))


def _parameters_of(part: _Part) -> Iterator[nn.Parameter]:
    return iter([part]) if isinstance(part, nn.Parameter) else part.parameters()
