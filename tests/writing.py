"""Writes a converted model as it is, with nothing quantised."""

from lanewise.conversion import header
from lanewise.files.mapping import read


def write(converted, path):
    tensors = converted.tensors
    start, offsets, size = header(converted.metadata, {name: (t.format, t.shape) for name, t in tensors.items()})
    with open(path, "wb") as file:
        file.write(start)
        for name, tensor in tensors.items():
            file.seek(offsets[name])
            file.writelines(read(part).tobytes() for part in tensor.parts)
        file.truncate(size)
    return path
