"""What a command does before it first uses a device."""

import argparse
import signal

from camix.cli import stop_at_once
from camix.errors import InputError
from camix.runtime import hosts


def start(args: argparse.Namespace) -> None:
    """Prepares for Ray, or joins the other hosts, if the flags ask."""
    placement = args.coordinator, args.num_processes, args.process_id
    is_distributed = args.distributed or placement != (None,) * 3
    if getattr(args, "jobs", 1) > 1 and (is_distributed or args.ray):
        raise InputError(
            "--jobs divides this one host. Leave out --ray and the flags for several hosts."
        )
    if getattr(args, "ray", None):
        if is_distributed:
            raise InputError(
                "--ray gives each run one process. Leave out the flags for several hosts."
            )
        if signal.getsignal(signal.SIGINT) is stop_at_once:  # Ray must be shut down in order.
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if None not in placement[1:] and args.process_id >= args.num_processes:
        raise InputError("--process-id counts from 0, so it must be below --num-processes.")
    if is_distributed:
        hosts.join(*placement, args.peer_wait)
