"""`samerun new`: a small project that trains at once."""

from pathlib import Path

from framework.errors import UsageError

_TEMPLATE = Path(__file__).with_name("template")
FIRST_CONFIG = "output/spirals/toy/mlp/mlp.py"


def write_project(folder: Path) -> list[Path]:
    """Returns the files written, relative to `folder`. Nothing that exists is overwritten."""
    sources = [path for path in sorted(_TEMPLATE.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    # Stored without its dot, which would make it act on the template itself.
    names = [Path(".gitignore") if path.name == "gitignore" else path.relative_to(_TEMPLATE) for path in sources]
    for name in names:
        if (folder / name).exists():
            raise UsageError(f"{folder / name} exists already, so nothing was written. Choose a new or empty folder.")
    try:
        for source, name in zip(sources, names, strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    return names
