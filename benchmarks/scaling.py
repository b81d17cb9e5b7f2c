"""Models the efficiency of large models' plans on many threads, from times taken here. It needs two idle cores.

python benchmarks/scaling.py [--threads 64] [--losses] [MODEL ...]
"""

import argparse
from collections import Counter
from itertools import product
from typing import NamedTuple

from lanewise.compiler.targets import choose_target
from lanewise.gates.speed.scaling.overheads import measure_overheads
from lanewise.gates.speed.scaling.replay import Replay
from lanewise.gates.speed.scaling.sharing import duration
from lanewise.gates.speed.scaling.weightless import BLUEPRINTS, CONTEXTS, LOADS, Weightless, shape_of

DEARER = 1, 5  # times the barrier that is measured


class Cost(NamedTuple):
    """Of a step, in all the blocks that have it."""

    name: str
    alone: float
    shared: float


def costs(model, alone, shared, shape, overheads):
    steps = shared.plan.steps
    timed = zip(steps, model.repeats(steps), alone.times(shape), shared.times(shape), strict=True)
    for step, repeats, one, many in timed:
        serial = min(sum(map(sum, times)) for times in (one, many))  # one thread takes whichever plan is faster
        both = serial, duration(many, overheads.barrier)
        yield Cost(f"{step.call.name} on {len(many)}", *(repeats * (time + overheads.step) for time in both))


def efficiency(costs, threads):
    return sum(cost.alone for cost in costs) / (threads * sum(cost.shared for cost in costs))


def print_losses(costs, threads):
    lost, whole = Counter(), sum(cost.shared for cost in costs)
    for cost in costs:
        lost[cost.name] += (cost.shared - cost.alone / threads) / whole
    worst = (f"{name} {share:.1%}" for name, share in lost.most_common() if share >= 0.005)
    print(f"    of {whole * 1e3:.2f} ms:", ", ".join(worst))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(BLUEPRINTS), help=", ".join(BLUEPRINTS))
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--contexts", type=int, nargs="+", default=CONTEXTS, help="multiples of 64, from 512 up")
    parser.add_argument("--barriers", type=float, nargs="+", help="in microseconds, in place of those that it derives")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--losses", action="store_true", help="also say which steps lose the time, and their teams")
    options, target = parser.parse_args(), choose_target()
    measured = measure_overheads(target)
    print(f"A step costs {measured.step * 1e6:.2f} us, and its barrier {measured.barrier * 1e6:.2f} us more.")
    barriers = options.barriers or [factor * measured.barrier * 1e6 for factor in DEARER]
    print(f"Efficiency on {options.threads} threads, with barriers of", ", ".join(f"{us:.2f} us" for us in barriers))
    assumed = [measured._replace(barrier=us / 1e6) for us in barriers]
    for name in options.models:
        model = Weightless(BLUEPRINTS[name], target)
        alone, shared = (Replay(model, threads, options.rounds) for threads in (1, options.threads))
        for load, context in product(LOADS, options.contexts):
            tables = [list(costs(model, alone, shared, shape_of(load, context), each)) for each in assumed]
            cells = (f"{efficiency(table, options.threads):6.1%}" for table in tables)
            print(f"{name:14} {load:14} context {context:7,}", *cells, flush=True)
            if options.losses:
                print_losses(tables[0], options.threads)


if __name__ == "__main__":
    main()
