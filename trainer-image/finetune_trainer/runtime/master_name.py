"""Waits for node 0's name to resolve. torchrun would too, but its pauses grow to a minute."""

import ipaddress
import logging
import socket
import time

log = logging.getLogger(__name__)

# A pod's name appears a second or two after the pod starts, and cluster DNS keeps "no such name" for 30 s.
_FIRST_LOOKUP_SECONDS = 3


def await_name(master: str, seconds_since_start: float) -> None:
    """The launcher ends a wait that is too long."""
    if _is_address(master):
        return
    time.sleep(max(0, _FIRST_LOOKUP_SECONDS - seconds_since_start))
    told = False
    while True:
        try:
            socket.getaddrinfo(master, None)
        except OSError:
            if not told:
                log.info("Waiting for the name %s to resolve", master)
                told = True
            time.sleep(0.5)
        else:
            return


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
