"""Further arguments are the start method, this node's number and the count of nodes."""

import sys

import plain
import torch.distributed as dist
import torch.multiprocessing as mp


def main(index, node, nodes):
    dist.init_process_group("gloo", rank=2 * node + index, world_size=2 * nodes)
    plain.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    method, node, nodes = sys.argv[3:] or ("spawn", 0, 1)
    mp.start_processes(main, (int(node), int(nodes)), nprocs=2, start_method=method)
