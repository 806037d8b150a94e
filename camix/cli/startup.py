"""What a command does before it first uses a device."""

import argparse

from camix.errors import InputError
from camix.training import hosts, process


def is_distributed(args: argparse.Namespace) -> bool:
    return (
        args.distributed or (args.coordinator, args.num_processes, args.process_id) != (None,) * 3
    )


def start(args: argparse.Namespace) -> None:
    """Tunes the process and, if the flags ask, joins the other hosts."""
    process.configure()
    if None not in (args.process_id, args.num_processes) and args.process_id >= args.num_processes:
        raise InputError("--process-id counts from 0, so it must be below --num-processes.")
    if is_distributed(args):
        hosts.join(args.coordinator, args.num_processes, args.process_id, args.peer_wait)
