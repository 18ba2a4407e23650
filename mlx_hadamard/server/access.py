"""Who may use the server.

A browser lets any page post to loopback, and names the page in `Origin`. A page can also point its
own name at 127.0.0.1 (DNS rebinding). It may then read answers, but its name is in `Host`.
"""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from aiohttp import web

from .bodies import APIError

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?")
# No web site can have these names. Containers reach their host's loopback by the last two.
_LOCAL_NAMES = re.compile(r"(.+\.)?localhost|host\.(docker|containers)\.internal")


def _host_name(authority: str) -> str:
    """Without its port. It is empty if `authority` is malformed."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return found[1] or found[2] if found else ""


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return bool(_LOCAL_NAMES.fullmatch(name))
    return address.is_loopback or address.is_unspecified


@dataclass(frozen=True)
class Access:
    api_key: str | None
    origins: Collection[str]  # of the web pages that may use the server
    loopback_name: str | None = None  # --host, if only this machine can reach that

    def _allows(self, origin: str) -> bool:
        listed = {each.lower().rstrip("/") for each in self.origins}
        return "*" in listed or origin.lower() in listed

    def _answers_to(self, host: str) -> bool:
        """A proxy passes its own name on, so those of the allowed origins count too."""
        if self.loopback_name is None or _is_local(name := _host_name(host)):
            return True
        proxies = (_host_name(each.partition("://")[2].rstrip("/")) for each in self.origins)
        return bool(name) and name in (self.loopback_name.lower(), *proxies)

    def _check_sender(self, http: web.Request) -> None:
        if not all(map(self._allows, http.headers.getall("Origin", ()))):
            message = "This web page may not use the server. Name it in --allowed-origins."
            raise APIError(message, status=403, code="origin_not_allowed")
        if not all(map(self._answers_to, http.headers.getall("Host", ()))):
            message = (
                "The server does not answer to this host name. Use localhost, or name the "
                "proxy's URL in --allowed-origins."
            )
            raise APIError(message, status=403, code="host_not_allowed")

    def check(self, http: web.Request) -> None:
        self._check_sender(http)
        if self.api_key is None or http.path == "/health" or http.method == "OPTIONS":
            return
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        given, wanted = (x.encode(errors="surrogateescape") for x in (key.strip(), self.api_key))
        if scheme.lower() != "bearer" or not hmac.compare_digest(given, wanted):
            message = "Send the server's API key, as `Authorization: Bearer KEY`."
            raise APIError(message, status=401, code="invalid_api_key")

    async def allow(self, http: web.Request, response: web.StreamResponse) -> None:
        origin = "*" if "*" in self.origins else http.headers.get("Origin")
        if origin is not None and self._allows(origin):
            asked = http.headers.get("Access-Control-Request-Headers", "*")
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Allow-Methods"] = "*"
            response.headers["Access-Control-Allow-Headers"] = asked  # "*" omits Authorization
            response.headers["Vary"] = "Origin"
