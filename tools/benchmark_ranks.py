"""What sharding gains, exchange included, beside what the same processes gain with no exchange at all.

python -m paddle.distributed.launch --nproc_per_node 2 tools/benchmark_ranks.py
"""

from __future__ import annotations

import argparse
import statistics
import time

import contenders
import gloo_support
import paddle.distributed as dist
import shapes
from paddle.distributed import fleet

from paddle_muon import MuonShardingOptimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="gpt2-124m")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks == 1:
        parser.error("start it with the launcher")
    gloo_support.separate_group_stores()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": ranks}
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")

    rows = shapes.matrices(shapes.read_model(shapes.DEFAULT_FILE, args.model), args.layers)
    alone, sharded = contenders.Ours(rows), contenders.Ours(rows)
    sharded.optimizer = fleet.distributed_optimizer(MuonShardingOptimizer(sharded.optimizer))
    runs = {"one process": alone if rank == 0 else None, "independent": alone, "sharded": sharded}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(args.repeats + 1):
        for name, contender in runs.items():
            dist.barrier()
            start = time.perf_counter()
            if contender:
                contender.timed_step()
            own = time.perf_counter() - start
            dist.barrier()
            times[name].append(own if name == "one process" else time.perf_counter() - start)
    one, independent, shared = (statistics.median(each[1:]) for each in times.values())
    if rank == 0:
        print(f"{args.model}, {args.layers} layers: one process {one:.2f} s")
        print(f"{ranks} independent processes: {independent:.2f} s, gain {ranks * one / independent:.2f}")
        print(f"{ranks} sharded ranks: {shared:.2f} s, gain {one / shared:.2f}")
        print(f"sharded gain / independent gain: {independent / ranks / shared:.2f}")


if __name__ == "__main__":
    main()
