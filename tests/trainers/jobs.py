"""Running a script of this folder as real processes, on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


def launch(script, folder, *arguments, processes=1, code=0, env=None):
    """Returns what each rank wrote to `folder/result-RANK.json`."""
    results = [folder / f"result-{rank}.json" for rank in range(processes)]
    for result in results:
        result.unlink(missing_ok=True)
    command = [Path(__file__).with_name(script), folder, *arguments]
    run_ranks(command, folder, processes=processes, code=code, env=env)
    return [json.loads(result.read_text()) for result in results if code == 0]


def run_ranks(command, folder, *, processes=1, code=0, env=None):
    """Start Python once for each rank, as torchrun would, and check how each one exits."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        **(env or {}),
    }
    command = [sys.executable, *map(str, command)]
    logs = [folder / f"rank-{rank}.log" for rank in range(processes)]
    running = []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                running.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
        for process, path in zip(running, logs, strict=True):
            assert process.wait(timeout=400) == code, path.read_text()
    finally:
        for process in running:
            process.kill()


def report(result):
    """The other end of `launch`. It ends a job that has a torch process group."""
    (Path(sys.argv[1]) / f"result-{os.environ['RANK']}.json").write_text(json.dumps(result))
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.barrier()
        os._exit(0)  # Now and then, a thread of gloo aborts the process while Python shuts down.


@contextmanager
def all_rates():
    """A list that gets all groups' rates at each step of any optimizer."""
    from torch.optim.optimizer import register_optimizer_step_post_hook  # Not for the JAX job.

    seen = []

    def record(optimizer, *_):
        seen.append([float(group["lr"]) for group in optimizer.param_groups])

    with register_optimizer_step_post_hook(record):
        yield seen


def record_rates(optimizer):
    """A list that gets the first group's rate at each of the optimizer's own steps."""
    seen = []
    optimizer.register_step_pre_hook(lambda o, *_: seen.append(float(o.param_groups[0]["lr"])))
    return seen
