"""Logs written to order, in the formats that launchers and NCCL use."""


def traceback(error, prefix="", file="train.py", function="step"):
    lines = [
        "Traceback (most recent call last):",
        '  File "/job/train.py", line 90, in <module>',
        "    main()",
        f'  File "/job/{file}", line 41, in {function}',
        "    work()",
        *error.split("\n"),
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def raised(rank, error="ValueError: bad sample", **options):
    return traceback(error, f"[rank{rank}]: ", **options)


def lost_peer(rank):
    return raised(rank, "RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer")


def steps(first, last, loss="1.5"):
    return "".join(f"step {number} loss {loss}\n" for number in range(first, last + 1))


def torchrun_ends(rank, code=1, closed=0, local_rank=None, host="node-a", has_summary=True):
    local_rank, source = rank if local_rank is None else local_rank, "12:00:09.000 77 api.py:1]"
    lines = [
        f"W0301 {source} Sending process {900 + n} closing signal SIGTERM" for n in range(closed)
    ]
    lines.append(
        f"E0301 {source} failed (exitcode: {code}) local_rank: {local_rank} (pid: {100 + rank}) of binary: py"
    )
    summary = [
        "Traceback (most recent call last):",
        '  File "/env/site-packages/torch/distributed/run.py", line 9, in main',
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "Root Cause (first observed failure):",
        "[0]:",
        f"  host      : {host}",
        f"  rank      : {rank} (local_rank: {local_rank})",
        f"  exitcode  : {code} (pid: {100 + rank})",
    ]
    return "\n".join(lines + summary * has_summary) + "\n"


def timed_out(
    rank, seq=50, op="ALLREDUCE", size=8, group="0 PG GUID 0(default_pg)", group_rank=None
):
    start = f"[rank{rank}]:[E301 12:00:05.1 ProcessGroupNCCL.cpp:1]"
    inside = rank if group_rank is None else group_rank
    return (
        f"{start} [Rank {inside}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
        f"OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600001 "
        f"milliseconds before timing out.\n{start} [PG ID {group} Rank {inside}] PG status: "
        f"last enqueued work: {seq}, last completed work: {seq - 1}\n"
    )


def told_of_timeout(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E301 12:00:06.1 ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
        f"Received a dump signal due to a collective timeout from  rank 1. Last enqueued NCCL work: "
        f"{enqueued}, last completed NCCL work: {completed}.\n"
    )


def out_of_memory(asked, free, tensors, unused, holders):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked} GiB. GPU 0 has a total "
        f"capacity of 80.00 GiB of which {free} GiB is free. {holders} Of the allocated memory "
        f"{tensors} GiB is allocated by PyTorch, and {unused} GiB is reserved by PyTorch but unallocated."
    )


def labelled(text, label):
    return "".join(f"{label}{line}" for line in text.splitlines(keepends=True))


CRASH = steps(1, 30) + lost_peer(0) + raised(2) + lost_peer(3) + torchrun_ends(0, closed=3)
