"""One rank of a test job: python worker.py TOPOLOGY DIRECTORY CASE...."""

import contextlib
import json
import sys
import traceback
from pathlib import Path

import gloo_support
import numpy as np
import paddle
import paddle.distributed as dist
from helpers import fp32_products, isolated
from paddle.distributed import fleet
from registry import TOPOLOGIES, WITHIN_SHARDING, all_cases

from paddle_muon import MuonShardingOptimizer


class Context:
    def __init__(self, topology, directory):
        gloo_support.separate_group_stores()
        gloo_support.allow_model_parallel_layers()
        self.topology, self.directory = topology, Path(directory)
        strategy = fleet.DistributedStrategy()
        degrees = {
            f"{kind}_degree": TOPOLOGIES[topology].get(kind, 1) for kind in ("dp", "mp", "pp", "sharding", "sep")
        }
        if topology in WITHIN_SHARDING:
            degrees |= WITHIN_SHARDING[topology]
            degrees["order"] = ["sharding", "moe_sharding", "pp", "sep", "cp", "dp", "ep", "mp"]
        strategy.hybrid_configs = {**degrees, "mp_configs": {"need_broadcast_data": False}}
        strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 32, "enable_partial_send_recv": False}
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
        self.strategy, self.hcg = fleet.fleet._user_defined_strategy, fleet.get_hybrid_communicate_group()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.shards = self.hcg.get_sharding_parallel_world_size()
        # Ranks with the same `replica` see the same data.
        self.replica = self.hcg.get_data_parallel_rank() * self.shards + self.hcg.get_sharding_parallel_rank()
        self.replicas = self.hcg.get_data_parallel_world_size() * self.shards

    def configure(self, comm_overlap=False, accumulate_steps=1, comm_buffer_size_MB=256, split_param=False, **sharder):
        self.sharder_options = sharder
        configs = self.strategy.hybrid_configs["sharding_configs"]
        configs.comm_overlap, configs.accumulate_steps = comm_overlap, accumulate_steps
        configs.comm_buffer_size_MB, configs.split_param = comm_buffer_size_MB, split_param

    def shard(self, muon):
        return fleet.distributed_optimizer(MuonShardingOptimizer(muon, **self.sharder_options))

    def share(self, value):
        gathered = []
        dist.all_gather_object(gathered, value)
        return gathered

    def assert_identical(self, params):
        for arrays in zip(*self.share([param.astype("float32").numpy() for param in params])):
            for array in arrays[1:]:
                np.testing.assert_array_equal(array, arrays[0])


def main(topology, directory, *only):
    context = Context(topology, directory)
    with (context.directory / f"{topology}-{context.rank}.jsonl").open("w", buffering=1) as results:
        for name, (function, point) in all_cases()[topology].items():
            if name not in only:
                continue
            context.configure()
            fleet.fleet.user_defined_optimizer = None  # Or the last case's sharder would count as this one's company.
            paddle.seed(0)
            try:
                with isolated(), contextlib.nullcontext() if function.default_products else fp32_products():
                    function(context, **point)
                failure = None
            except BaseException:  # pytest's own failures are not Exceptions.
                failure = traceback.format_exc()
            results.write(json.dumps([name, failure]) + "\n")
            assert context.share(name) == [name] * context.size, "The ranks fell out of step."


if __name__ == "__main__":
    main(*sys.argv[1:])
