"""The environment by which Paddle's ranks find each other on one machine."""

import socket
import sys
from contextlib import ExitStack

_HOST = "127.0.0.1"


def environments(ranks: int) -> list[dict[str, str]]:
    """What to add to each rank's environment. The ports are free just now, so ask anew for every start."""
    if ranks == 1:
        return [{}]
    master, *endpoints = _free_endpoints(ranks + 1)
    shared = {
        "PADDLE_MASTER": master,
        "PADDLE_NNODES": "1",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "POD_IP": _HOST,
        **dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"), str(ranks)),
        **dict(zip(("MASTER_ADDR", "MASTER_PORT"), master.split(":"), strict=True)),  # Paddle prefers these, if set
        **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
    }
    numbered = ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE")
    return [
        shared | dict.fromkeys((*numbered, "FLAGS_selected_gpus"), str(rank)) | {"PADDLE_CURRENT_ENDPOINT": endpoint}
        for rank, endpoint in enumerate(endpoints)
    ]


def _free_endpoints(count: int) -> list[str]:
    with ExitStack() as stack:  # all are held at once, so that they differ
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind((_HOST, 0))
        return [f"{_HOST}:{each.getsockname()[1]}" for each in sockets]
