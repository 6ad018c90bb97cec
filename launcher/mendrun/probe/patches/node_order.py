"""Gives the nodes that share a host the same ranks in every attempt.

torchrun's c10d rendezvous sorts the nodes by their address, and then by their launcher's pid. Each
node has its own ranks' trails and snapshots, which would be of no use with other ranks.
"""

from __future__ import annotations

from typing import Any

from .. import patch_table as table
from ..context import Probe
from ..hooks import Call


def keep_node_order(probe: Probe) -> None:
    def described(_: Call, node: Any) -> None:
        vars(node)["pid"] = probe.orders.node_order or node.pid

    probe.patcher.wrap(table.DESCRIBE_NODE, after=described)
