"""Which proxy a request goes through.

httpx2's client would choose it too, but it first sets up every proxy that is named, and so fails
for one that has nothing to do with the request. These are its rules, which are curl's.
"""

from __future__ import annotations

import ipaddress
from urllib.request import getproxies

import httpx2


def proxy_for(url: httpx2.URL) -> str | None:
    """The URL of the proxy that a request for ``url`` goes through, if any."""
    if url.host == "localhost" or _is_within(url.host, "127.0.0.0/8", "::1"):
        return None  # a proxy could not reach it
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    exempt = proxies.get("no", "").lower().split(",")
    if not proxy or any(_covers(entry.strip(), url) for entry in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, url: httpx2.URL) -> bool:
    """Whether one entry of ``NO_PROXY`` takes in ``url``."""
    if entry == "*" or _is_within(url.host, entry):
        return True
    scheme, _, address = entry.rpartition("://")
    try:
        pattern = httpx2.URL(f"{scheme or 'all'}://{address}")
    except httpx2.InvalidURL:
        return False
    if pattern.scheme not in ("all", url.scheme) or pattern.port not in (None, url.port):
        return False
    if pattern.path != "/":
        return False  # a network, which the host is not in
    domain = pattern.host.removeprefix("*")
    if not domain:
        return bool(scheme)
    if domain.startswith("."):
        return url.host.endswith(domain)
    if scheme and domain == pattern.host:
        return url.host == domain
    return url.host == domain or url.host.endswith(f".{domain}")


def _is_within(host: str, *networks: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
        return any(address in ipaddress.ip_network(each, strict=False) for each in networks)
    except ValueError:
        return False
