"""Multi-process training: launching with `spawn` or under torchrun, and collective operations."""

import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, multiprocessing

from vda.engine.device import Runtime
from vda.errors import UserError, convert_to_user_error
from vda.garbage_collection import reduce_full_garbage_collections
from vda.logs import log_to_console
from vda.redaction import redact_console

# Other ranks wait longer than NCCL's default of ten minutes while rank 0 generates pseudo-labels.
PROCESS_GROUP_TIMEOUT = timedelta(hours=2)
SIGKILL_EXIT_CODE = -9  # Windows has no signal.SIGKILL to derive it from


@dataclass(frozen=True)
class Cluster:
    """The processes of a training run, with the names of detectron2's launch flags.

    Attributes:
        num_gpus: The number of processes on each machine, also on a CPU.
        num_machines: The number of machines.
        machine_rank: The index of this machine, from 0.
        dist_url: `tcp://HOST:PORT` of machine 0, or `auto` for a free port on a single machine.
    """

    num_gpus: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"

    @property
    def world_size(self) -> int:
        """The number of processes on all machines."""
        return self.num_gpus * self.num_machines


def get_rank() -> int:
    """Return this process's global rank, or 0 outside a process group."""
    return dist.get_rank() if get_world_size() > 1 else 0


def get_world_size() -> int:
    """Return the number of processes, or 1 outside a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_secondary_torchrun_process() -> bool:
    """Return whether torchrun started this process with a rank above 0. It needs no group."""
    return _is_launched_by_torchrun() and int(os.environ["RANK"]) > 0


def average_across_processes(tensors: Sequence[Tensor]) -> None:
    """Replace each of `tensors`, in place, with its mean over all processes, in one all-reduce."""
    if tensors and get_world_size() > 1:
        buffer = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(buffer)
        means = (buffer / get_world_size()).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view_as(tensor))


def broadcast_object(value: Any) -> Any:
    """Return rank 0's picklable `value` in every process."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects)
    return objects[0]


def all_gather_objects(value: Any) -> list[Any]:
    """Return every process's picklable `value`, in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def choose_backend(device_type: str) -> str:
    """Return the `torch.distributed` backend for `device_type`. Windows has no NCCL."""
    return "nccl" if device_type == "cuda" and dist.is_nccl_available() else "gloo"


def launch(main_function: Callable[[], object], device: str, cluster: Cluster) -> bool:
    """Call `main_function` in every process of a run, inside a process group if there are several.

    Args:
        main_function: A picklable function without arguments.
        device: The value of MODEL.DEVICE.
        cluster: The processes to start. Under torchrun, they have been started already.

    Returns:
        Whether rank 0 ran in this process or in one of its children.
    """
    torch_device = Runtime.choose(device).device
    is_torchrun = _is_launched_by_torchrun()
    if torch_device.index is not None and (cluster.num_gpus > 1 or is_torchrun):
        raise UserError(
            f"MODEL.DEVICE {device} would put every process on one GPU. "
            "Set it to cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if torch_device.type == "mps" and (cluster.world_size > 1 or is_torchrun):
        raise UserError(
            "MODEL.DEVICE mps trains in one process only. Omit --num-gpus and torchrun."
        )
    if is_torchrun:
        log_to_console(quiet=is_secondary_torchrun_process())
        local_rank = int(os.environ["LOCAL_RANK"])
        with _join_process_group(torch_device.type, local_rank, "env://"):
            main_function()
    elif cluster.world_size == 1:
        main_function()
    else:
        _spawn_workers(main_function, torch_device.type, cluster)
    return cluster.machine_rank == 0 and not is_secondary_torchrun_process()


def _is_launched_by_torchrun() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


def _spawn_workers(main_function: Callable[[], object], device_type: str, cluster: Cluster) -> None:
    """Run this machine's processes until all have finished or one has failed."""
    if device_type == "cuda" and cluster.num_gpus > torch.cuda.device_count():
        raise UserError(f"--num-gpus {cluster.num_gpus}: found {torch.cuda.device_count()} GPUs")
    if cluster.machine_rank >= cluster.num_machines:
        raise UserError("--machine-rank counts from 0 and must be below --num-machines")
    dist_url = _resolve_dist_url(cluster)
    error_queue = multiprocessing.get_context("spawn").SimpleQueue()
    arguments = pickle.dumps(main_function), device_type, cluster, dist_url, error_queue
    workers: Any = multiprocessing.spawn(_run_worker, arguments, cluster.num_gpus, join=False)
    try:
        while not workers.join():
            pass
    except (
        multiprocessing.ProcessExitedException,
        multiprocessing.ProcessRaisedException,
    ) as error:
        if not error_queue.empty():
            raise UserError(error_queue.get()) from None
        # When one process is killed the others raise, and their exception may be reported first.
        was_killed = any(process.exitcode == SIGKILL_EXIT_CODE for process in workers.processes)
        if isinstance(error, multiprocessing.ProcessRaisedException) and not was_killed:
            raise
        cause = "process was killed, perhaps for lack of memory" if was_killed else error
        raise UserError(f"A training {cause}. Continue with --resume.") from None
    finally:
        for process in workers.processes:  # a signal may have reached only the parent
            process.terminate()
            process.join()


def _resolve_dist_url(cluster: Cluster) -> str:
    if cluster.dist_url != "auto":
        return cluster.dist_url
    if cluster.num_machines > 1:
        raise UserError("Several machines need --dist-url tcp://HOST:PORT of the first one.")
    with socket.create_server(("127.0.0.1", 0)) as server:  # port 0 selects a free port
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"


def _run_worker(
    local_rank: int,
    pickled_function: bytes,
    device_type: str,
    cluster: Cluster,
    dist_url: str,
    error_queue: Any,
) -> None:
    """Run `pickled_function` in a spawned process, and send any UserError to the parent."""
    reduce_full_garbage_collections()  # before the imports that loading the function causes
    main_function = pickle.loads(pickled_function)
    torch.set_num_threads(max(1, torch.get_num_threads() // cluster.num_gpus))
    global_rank = cluster.machine_rank * cluster.num_gpus + local_rank
    redact_console()
    log_to_console(quiet=global_rank > 0)
    try:
        with _join_process_group(
            device_type, local_rank, dist_url, rank=global_rank, world_size=cluster.world_size
        ):
            main_function()
    except UserError as error:
        error_queue.put(str(error))
        sys.exit(1)


@contextmanager
def _join_process_group(
    device_type: str, local_rank: int, init_method: str, **group_options: Any
) -> Iterator[None]:
    if device_type == "cuda":
        if local_rank >= (gpu_count := torch.cuda.device_count()):
            raise UserError(
                f"torchrun --nproc-per-node: more processes than the {gpu_count} GPUs here"
            )
        torch.cuda.set_device(local_rank)
    with convert_to_user_error(
        init_method, "cannot connect the processes", RuntimeError, ValueError
    ):
        dist.init_process_group(
            choose_backend(device_type), init_method, PROCESS_GROUP_TIMEOUT, **group_options
        )
    # No cleanup after an exception: other ranks would fail on the closed group and mask the cause.
    yield
    dist.destroy_process_group()
