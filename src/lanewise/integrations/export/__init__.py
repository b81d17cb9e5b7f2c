"""One format's kernels for C and C++: an object file and a header that need neither Python nor LLVM."""

from pathlib import Path

from lanewise.compiler import Target
from lanewise.compiler.library import Library
from lanewise.integrations.export.functions import Functions
from lanewise.integrations.export.header import DECLARATIONS, header
from lanewise.kernels.panels.layout import Layout


def _prefix(layout: Layout, target: Target) -> str:
    parts = "lanewise", layout.format.name.lower(), *["expanded"] * layout.expanded, target.name.replace("-", "_")
    return "_".join(parts)


def object_file(layout: Layout, target: Target) -> bytes:
    prefix, library = _prefix(layout, target), Library()
    functions = Functions(library, target, layout)
    for each in DECLARATIONS:
        parameters = {text.split()[-1].lstrip("*"): "*" in text for text in each.parameters.split(", ")}
        library.export(f"{prefix}_{each.name}", parameters, getattr(functions, each.name))
    return library.object_file(target)


def export(layout: Layout, target: Target, folder: Path) -> tuple[Path, Path]:
    """Writes the header and the object file. Their names, and their functions', say what they are for."""
    prefix = _prefix(layout, target)
    code, paths = object_file(layout, target), (folder / f"{prefix}.h", folder / f"{prefix}.o")
    folder.mkdir(parents=True, exist_ok=True)
    paths[0].write_text(header(prefix, layout, target), encoding="ascii")
    paths[1].write_bytes(code)
    return paths
