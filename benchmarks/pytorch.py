"""Generation speed and peak memory of `from_gguf`, beside transformers' own GGUF loading (which needs accelerate).

    python benchmarks/pytorch.py MODEL.gguf

Each side has a process of its own. They take turns to generate, so a change in the machine's load falls on them all.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

SIDES = [("lanewise", "float32"), ("transformers", "float32"), ("transformers", "bfloat16")]
PROMPT_TOKENS = 16


class Clock:
    """A streamer. `generate` hands it the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.rate = (len(self.times) - 2) / (self.times[-1] - self.times[1])


def serve(pipe: Connection, loader: str, dtype: str, path: Path, threads: int) -> None:
    """For each count of tokens that it is sent, answers with tokens a second and the peak memory so far."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    if loader == "lanewise":
        from lanewise.torch import from_gguf

        model = from_gguf(path, getattr(torch, dtype))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=dtype)
    prompt = torch.arange(100, 100 + PROMPT_TOKENS)[None]
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    while tokens := pipe.recv():
        model.generate(prompt, max_new_tokens=tokens + 1, streamer=(clock := Clock()), **options)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send((clock.rate, peak))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    context, pipes = multiprocessing.get_context("spawn"), {}
    for side in SIDES:
        pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, *side, options.model, options.threads), daemon=True).start()
        theirs.close()
        try:
            pipe.send(4)  # to warm up
            pipe.recv()
            pipes[side] = pipe
        except EOFError, ConnectionError:
            print(f"{' in '.join(side)} could not run this model")

    rates, peaks = {side: [] for side in pipes}, {}
    for _ in range(options.rounds):
        for side, pipe in pipes.items():
            time.sleep(0.2)  # for the last side's threads to stop spinning
            pipe.send(options.tokens)
            rate, peaks[side] = pipe.recv()
            rates[side].append(rate)

    for pipe in pipes.values():
        pipe.send(0)

    print(f"{options.model.name}, {options.threads} threads, {options.tokens} tokens after {PROMPT_TOKENS}")
    print(f"{'':22}{'tokens/s':>9}{'range':>16}{'peak MiB':>10}")
    speeds = {side: statistics.median(each) for side, each in rates.items()}
    for side, each in rates.items():
        spread = f"{min(each):.1f} to {max(each):.1f}"
        print(f"{' '.join(side):22}{speeds[side]:9.1f}{spread:>16}{peaks[side] / 2**20:10.0f}")
    if (ours := SIDES[0]) in speeds and (best := max(speeds.keys() - {ours}, key=speeds.get, default=None)):
        speed, memory = speeds[ours] / speeds[best], peaks[ours] / peaks[best]
        print(f"against {' in '.join(best)}: {speed:.2f}x the speed, in {memory:.2f} of the memory")


if __name__ == "__main__":
    main()
