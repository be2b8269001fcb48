"""Cloud platforms that start one command per node. That process is the node's only rank."""

import json
from collections.abc import Callable

from ..._base.errors import BadValue
from ..._base.variables import Env, number, shown, text
from .family import Family


def _one_per_node(node: tuple[int, str], nodes: tuple[int, str]) -> dict[str, tuple[int, str]]:
    local = {"local_rank": (0, node[1]), "local_world_size": (1, node[1])}
    return {"rank": node, "node_rank": node, "world_size": nodes, "num_nodes": nodes, **local}


def sagemaker_hosts(env: Env) -> list[str]:
    try:
        hosts = json.loads(env.get("SM_HOSTS", ""))
    except (ValueError, RecursionError):
        hosts = None
    if not isinstance(hosts, list) or text(env, "SM_CURRENT_HOST") not in hosts:
        raise BadValue(
            f"{shown(env, 'SM_HOSTS')} is not a JSON list that holds {shown(env, 'SM_CURRENT_HOST')}. "
            "Correct them, or unset both."
        )
    return hosts


def _sagemaker(env: Env) -> dict[str, tuple[int, str]]:
    hosts = sagemaker_hosts(env)
    node = hosts.index(env["SM_CURRENT_HOST"].strip())
    return _one_per_node((node, "SM_CURRENT_HOST"), (len(hosts), "SM_HOSTS"))


def _skypilot(env: Env) -> dict[str, tuple[int, str]]:
    node = number(env, "SKYPILOT_NODE_RANK")
    nodes = number(env, "SKYPILOT_NUM_NODES", least=1)
    if node is None or nodes is None:
        raise BadValue("SKYPILOT_NODE_RANK and SKYPILOT_NUM_NODES go together. Set both, or neither.")
    return _one_per_node((node, "SKYPILOT_NODE_RANK"), (nodes, "SKYPILOT_NUM_NODES"))


def _platform(name: str, marker: str, derive: Callable[[Env], dict[str, tuple[int, str]]]) -> Family:
    return Family(name, lambda env: text(env, marker), {}, derive=derive, markers=[marker])


SAGEMAKER = _platform("sagemaker", "SM_HOSTS", _sagemaker)
SKYPILOT = _platform("skypilot", "SKYPILOT_NODE_RANK", _skypilot)
