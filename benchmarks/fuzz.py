"""Damages the tests' tiny models at random, then loads and runs them: `python benchmarks/fuzz.py MINUTES [SEED]`.

It prints the seed of each case that crashes, hangs, passes the cap on memory or raises the wrong error. With 0 minutes
it runs only that case. It needs Linux.
"""

import json
import multiprocessing
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import psutil
import transformers

import lanewise as lw
from lanewise.files.tensor_types import TENSOR_TYPES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

NUMBERS = [0, 1, 2, 3, 7, 16, 64, 300, 301, 1 << 16, (1 << 31) - 1, 1 << 31, -1, 0.0, 0.5, 1e-29, 1e29, np.inf, np.nan]
ODD = [*NUMBERS, True, False, "", " ", "a", "yarn", "llama3", "llama", "gemma3", "<|im_end|>", "é", [1, 0], ["a"]]
ODD_JSON = [*ODD, None, [], {}, [[]], {"a": {}}, 1 << 64, 10**400, "\ud800", "\0", "..", "a" * 300]
# A sound file can also lead to these.
EXPECTED = re.compile(
    "no tokenizer|no chat template|does not accept these|not finite|context of|is empty|outside the voc"
)


def mutated(value, rng, odd):
    """A copy of nested lists and dicts, with one part replaced, removed, repeated or renamed."""
    if not isinstance(value, list | dict) or not value or rng.random() < 0.05:
        near = [value + 1, value - 1, value * 2, value // 2] if type(value) is int else []
        return rng.choice(near if near and rng.random() < 0.5 else odd)
    value = value.copy()
    key, other = rng.choices(list(value) if isinstance(value, dict) else range(len(value)), k=2)
    match rng.randrange(8):
        case 0:
            del value[key]
        case 1:
            value[key] = value[other]
        case 2 if isinstance(value, dict):
            value[key[: rng.randint(0, len(key))] + other[rng.randint(0, len(other)) :]] = value[key]
        case _:
            value[key] = mutated(value[key], rng, odd)
    return value


def damage_bytes(path, rng, within):
    data = bytearray(path.read_bytes())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(within, len(data)))
        data[at] = rng.choice([0, 1, 128, 255, rng.randrange(256), data[at] ^ 1 << rng.randrange(8)])
    path.write_bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def damaged_gguf(folder, rng):
    architecture, metadata, tensors = tiny.gguf_parts(rng.choice(tiny.IN_GGUF))
    if rng.random() < 0.3:
        metadata |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * len(tiny.TOKENS)}
    kind, name = rng.randrange(5), rng.choice(list(tensors))
    if kind == 0:
        shape = [rng.choice([n, n, 0, 1, n + 1, 2 * n]) for n in (1,) * rng.randrange(2) + tensors[name].shape]
        tensors[name] = np.resize(tensors.pop(rng.choice([name, rng.choice(list(tensors))])), shape)
    elif kind == 1:
        type, (*outer, cols) = rng.choice(list(TENSOR_TYPES.values())[:-1]), tensors[name].shape
        shape = *outer, -(-cols // type.block) * type.block_bytes
        tensors[name] = np.frombuffer(rng.randbytes(int(np.prod(shape))), np.uint8).reshape(shape), type.name
    for _ in range(rng.randint(1, 2) if kind in (2, 3) else 0):
        metadata = mutated(metadata, rng, ODD)
    tiny.write_gguf(folder / "m.gguf", architecture, metadata, tensors, split_max_tensors=rng.choice([0, 0, 9]))
    path = rng.choice(sorted(folder.iterdir()))
    if kind == 4:
        size = len(lw.open_gguf(path).header())
        damage_bytes(path, rng, rng.choice([800, size, size, 1 << 30]))
    return path


def damaged_folder(folder, rng, originals):
    shutil.copytree(rng.choice(originals), folder, dirs_exist_ok=True)
    path = rng.choice([*sorted(folder.iterdir()), *[folder / "config.json", folder / "tokenizer.json"] * 2])
    data, chance = path.read_bytes(), rng.random()
    if chance < 0.03:
        path.unlink()
    elif chance < 0.2:
        damage_bytes(path, rng, 4000)
    elif path.suffix == ".json":
        path.write_text(json.dumps(mutated(json.loads(data), rng, ODD_JSON)))
    else:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(mutated(json.loads(data[8:end]), rng, [*ODD_JSON, "BF16", "I32"])).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    return folder


def run_case(seed, folder, originals):
    """Returns whether the model loaded."""
    rng = random.Random(seed)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        source = damaged_gguf(folder, rng) if rng.random() < 0.5 else damaged_folder(folder, rng, originals)
    except Exception:  # the writer refuses some damage
        return False
    try:
        model = lw.load(source, 2, layout=rng.choice([None, "mapped"]), quantize=rng.choice([None, None, "Q8_0"]))
    except lw.ModelFileError:
        return False
    for use in (
        lambda: model.log_probabilities([0, model.vocabulary - 1] * 35),
        lambda: model.logits([0, model.vocabulary - 1]),
        lambda: [*model.generate("Hello é 12<|im_end|>", max_tokens=4, temperature=1, top_p=0.9, seed=0)],
        lambda: [*model.chat([{"role": "user", "content": "Hello"}], max_tokens=4, repetition_penalty=2)],
        lambda: model.generate_many([[0] * 70, [0] * 80], max_tokens=4, temperature=0, ignore_eos=True, draft="lookup"),
    ):
        try:
            use()
        except ValueError as error:
            if not isinstance(error, lw.ModelFileError) and not EXPECTED.search(str(error)):
                raise
    return True


def work(counts, deadline, *arguments):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (2 << 30),) * 2)
    warnings.simplefilter("error")
    while True:
        signal.alarm(60)  # which leaves time to compile kernels
        try:
            counts[1] += run_case(counts[0], *arguments)
        except BaseException as error:  # a panic in a Rust library is not an Exception
            counts[2] += 1
            print(f"seed {counts[0]}: {error!r:.200}\n{traceback.format_tb(error.__traceback__)[-1]}", flush=True)
        counts[0] += 1
        if time.monotonic() > deadline:
            return


def main(minutes, first=0):
    transformers.logging.disable_progress_bar()
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + 60 * minutes
    counts = context.RawArray("q", [first, 0, 0])  # the next seed, the models that loaded, and the faults
    with tempfile.TemporaryDirectory() as root:
        originals = [tiny.save_folder(name, Path(root, name), max_shard_size="400KB") for name in sorted(tiny.VARIANTS)]
        while counts[0] == first or time.monotonic() < deadline:
            worker = context.Process(target=work, args=(counts, deadline, Path(root, "case"), originals))
            worker.start()
            worker.join()
            if worker.exitcode:
                print(f"seed {counts[0]}: the process ended with {worker.exitcode}", flush=True)
                counts[0], counts[2] = counts[0] + 1, counts[2] + 1
    print(f"{counts[0] - first:,} cases, of which {counts[1]:,} loaded; {counts[2]:,} faults")
    return counts[2] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
